// Statistics in float64, to which any number of float32 ones can be added in turn.
#pragma once

#include "ops/statistics.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

template <int N>
struct WideSums {
  double value[N];

  template <class More = Sums<N>>
  FOLDNORM_INLINE void add(const More& more) {
    for (int i = 0; i < N; ++i) value[i] += more.value[i];
  }

  [[nodiscard]] FOLDNORM_INLINE Sums<N> rounded() const {
    Sums<N> sums;
    for (int i = 0; i < N; ++i) sums.value[i] = static_cast<float>(value[i]);
    return sums;
  }
};

struct WideMoments {
  double count;
  double mean;
  double squared_deviations;

  // `more` is not empty.
  template <class More>
  FOLDNORM_INLINE void add(const More& more) {
    const double share = more.count / (count + more.count);
    const double gap = more.mean - mean;
    squared_deviations += more.squared_deviations + count * share * gap * gap;
    mean += gap * share;
    count += more.count;
  }

  [[nodiscard]] FOLDNORM_INLINE Moments rounded() const {
    return {static_cast<float>(count), static_cast<float>(mean),
            static_cast<float>(squared_deviations)};
  }
};

// Of `count` partial ones that are `step` apart.
template <class Wide>
FOLDNORM_INLINE Wide wide_total(const Wide* partials, std::int64_t count, std::int64_t step) {
  Wide total = {};
  for (std::int64_t i = 0; i < count; ++i) total.add(partials[i * step]);
  return total;
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
