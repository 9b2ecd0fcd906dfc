// The maths of Tanimoto similarity. V is a float or a CPU vector of floats.
#pragma once

#include "common/statistics.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm {

struct Tanimoto {
  template <class V = float>
  using Statistic = Sums<3, V>;  // Σxy, Σx², Σy²

  // Where a forward pass writes. Small, so that a merging kernel has all its arguments in cache
  // before it waits.
  struct Results {
    float eps;
    bool is_exact;  // has the eager expression's bits, even where its sums overflow
    float* similarity;
    float* sums;
    std::int64_t sums_apart;

    FOLDNORM_INLINE void operator()(std::int64_t index, const Statistic<>& total) const {
      if (similarity != nullptr) {
        const float below = denominator(total, eps);
        similarity[index] = (total.value[0] + eps) / (is_exact ? below : nan_if_infinite(below));
      }
      if (sums == nullptr) return;
      for (int i = 0; i < 3; ++i) sums[place_of(index, i, sums_apart)] = total.value[i];
    }
  };

  // The gradient by x is of_x * x + of_other * y, and that by y is of_y * y + of_other * x.
  template <class V = float>
  struct Slopes {
    V of_x;
    V of_y;
    V of_other;

    [[nodiscard]] FOLDNORM_INLINE V by_x(const V& x, const V& y) const {
      return multiply_add<V>(x, of_x, y * of_other);
    }
    [[nodiscard]] FOLDNORM_INLINE V by_y(const V& x, const V& y) const {
      return multiply_add<V>(y, of_y, x * of_other);
    }
  };

  template <class V>
  static FOLDNORM_INLINE void add(Statistic<V>& sums, const V& x, const V& y) {
    sums.value[0] = multiply_add(x, y, sums.value[0]);
    sums.value[1] = multiply_add(x, x, sums.value[1]);
    sums.value[2] = multiply_add(y, y, sums.value[2]);
  }

  template <class V>
  static FOLDNORM_INLINE V denominator(const Statistic<V>& sums, float eps) {
    return sums.value[1] + sums.value[2] - sums.value[0] + eps;
  }

  template <class V>
  static FOLDNORM_INLINE V similarity(const Statistic<V>& sums, float eps) {
    return (sums.value[0] + eps) / nan_if_infinite(denominator(sums, eps));
  }

  template <class Forward>
  static FOLDNORM_INLINE Results results(const Forward& args, bool is_exact = false) {
    return {args.eps, is_exact, args.similarity, args.sums, args.sums_apart};
  }

  // What a backward pass reads for one result.
  struct Incoming {
    Statistic<> sums;  // or their gradient
    float grad;
  };

  template <class Backward>
  static FOLDNORM_INLINE Incoming incoming(const Backward& args, std::int64_t index) {
    const float* from = args.grad_sums != nullptr ? args.grad_sums : args.sums;
    Incoming read = {};
    for (int i = 0; i < 3; ++i) read.sums.value[i] = from[place_of(index, i, args.sums_apart)];
    if (args.grad_sums == nullptr)
      read.grad = args.grad_similarity[index * args.grad_similarity_stride];
    return read;
  }

  template <class Backward>
  static FOLDNORM_INLINE Slopes<> slopes(const Backward& args, const Incoming& read) {
    const float* sums = read.sums.value;
    if (args.grad_sums != nullptr) return {2 * sums[1], 2 * sums[2], sums[0]};
    const float ratio = similarity(read.sums, args.eps);
    const float scale = read.grad / denominator(read.sums, args.eps);
    return {-2 * ratio * scale, -2 * ratio * scale, (1 + ratio) * scale};
  }

  template <class Backward>
  static FOLDNORM_INLINE Slopes<> slopes(const Backward& args, std::int64_t index) {
    return slopes(args, incoming(args, index));
  }

 private:
  static FOLDNORM_INLINE std::int64_t place_of(std::int64_t index, int sum, std::int64_t apart) {
    return apart == 0 ? 3 * index + sum : index + sum * apart;
  }
};

}  // namespace foldnorm
