// What a set of elements folds into. A value-initialized statistic is that of the empty set.
#pragma once

#include "common/portable.h"

namespace foldnorm {

template <int N, class V = float>
struct Sums {
  V value[N];

  FOLDNORM_INLINE const V& operator[](int i) const { return value[i]; }
};

template <int N, class V>
FOLDNORM_INLINE Sums<N, V> merge(Sums<N, V> a, const Sums<N, V>& b) {
  for (int i = 0; i < N; ++i) a.value[i] += b.value[i];
  return a;
}

// Welford's moments. A variance from these never cancels, and the mean of equal elements is exactly
// that element.
struct Moments {
  float count;
  float mean;
  float squared_deviations;
};

// Chan, Golub and LeVeque's update. `a` may be empty only if `b` is too.
FOLDNORM_INLINE Moments merge(const Moments& a, const Moments& b) {
  const float count = a.count + b.count;
  const float share = divide_by_count(b.count, count);
  const float gap = b.mean - a.mean;
  // The weight comes first: it is 0 for an empty `b`, whose squared gap may overflow.
  const float weighted_gap = a.count * share * gap;
  return {count, multiply_add(gap, share, a.mean),
          multiply_add(weighted_gap, gap, a.squared_deviations + b.squared_deviations)};
}

// The same for two sets of one size, which needs no division.
FOLDNORM_INLINE Moments merge_halves(const Moments& a, const Moments& b) {
  const float gap = b.mean - a.mean;
  return {2 * a.count, multiply_add(gap, 0.5F, a.mean),
          multiply_add(0.5F * a.count * gap, gap, a.squared_deviations + b.squared_deviations)};
}

// With the sum of squares in place of the squared deviations.
FOLDNORM_INLINE Moments about_zero(const Moments& set) {
  return {set.count, 0, multiply_add(set.count * set.mean, set.mean, set.squared_deviations)};
}

// What stands in for an absent weight and bias. Adding -0 changes nothing, not even a zero's sign.
inline constexpr float kNoWeight = 1.0F;
inline constexpr float kNoBias = -0.0F;

FOLDNORM_INLINE float inverse_of(std::int64_t width) { return 1.0F / static_cast<float>(width); }

}  // namespace foldnorm
