// Statistics in float64, to which any number of float32 ones can be added in turn.
#pragma once

#include "common/statistics.h"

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

// Sums of deviations from the first part's mean. Float64 has the bits to spare for what cancels.
struct WideMoments {
  double count;
  double pivot;
  double sum;
  double squares;

  FOLDNORM_INLINE void add(const WideMoments& more) {
    if (count == 0) pivot = more.pivot;
    const double gap = more.pivot - pivot;
    const double moved = more.sum + more.count * gap;
    squares += more.squares + gap * (more.sum + moved);
    sum += moved;
    count += more.count;
  }

  FOLDNORM_INLINE void add(const Moments& more) {
    add(WideMoments{more.count, more.mean, 0, more.squared_deviations});
  }

  [[nodiscard]] FOLDNORM_INLINE Moments rounded() const {
    const double correction = sum / count;
    return {static_cast<float>(count), static_cast<float>(pivot + correction),
            static_cast<float>(squares - sum * correction)};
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
