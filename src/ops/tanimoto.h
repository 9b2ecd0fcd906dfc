// The maths of Tanimoto similarity. V is a float or a CPU vector of floats.
#pragma once

#include "foldnorm/tanimoto.h"
#include "ops/statistics.h"

namespace foldnorm {

struct Tanimoto {
  template <class V = float>
  using Statistic = Sums<3, V>;  // Σxy, Σx², Σy²

  // The gradient by either input is own * that input + other * the other one.
  struct Slopes {
    float own;
    float other;
  };

  template <class V>
  static FOLDNORM_INLINE void add(Statistic<V>& sums, const V& x, const V& y) {
    sums.value[0] = multiply_add(x, y, sums.value[0]);
    sums.value[1] = multiply_add(x, x, sums.value[1]);
    sums.value[2] = multiply_add(y, y, sums.value[2]);
  }

  static FOLDNORM_INLINE float denominator(const float* sums, float eps) {
    return sums[1] + sums[2] - sums[0] + eps;
  }

  template <class Args>
  static FOLDNORM_INLINE void finish(const Args& args, std::int64_t row, const Statistic<>& sums) {
    args.similarity[row] = (sums.value[0] + args.eps) / denominator(sums.value, args.eps);
    if (args.sums == nullptr) return;
    for (int i = 0; i < 3; ++i) args.sums[3 * row + i] = sums.value[i];
  }

  static FOLDNORM_INLINE Slopes slopes(const TanimotoBackward& args, std::int64_t row) {
    const float* sums = args.sums + 3 * row;
    const float grad = args.grad_similarity[row * args.grad_similarity_stride];
    const float below = denominator(sums, args.eps);
    const float similarity = (sums[0] + args.eps) / below;
    const float scale = grad / below;
    return {-2 * similarity * scale, (1 + similarity) * scale};
  }

  template <class V>
  static FOLDNORM_INLINE V gradient(const V& own, const V& other, Slopes slopes) {
    return multiply_add<V>(own, slopes.own, other * slopes.other);
  }
};

}  // namespace foldnorm
