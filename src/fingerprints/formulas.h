// Scores, ranks and thresholds of bit fingerprints, from their counts of set bits.
#pragma once

#include <cmath>
#include <cstring>

#include "common/portable.h"
#include "foldnorm/fingerprints.h"

namespace foldnorm {

struct BitCounts {
  int common;
  int either;
};

struct WeightedCounts {
  double common;
  double either;
};

// Of two counts of bits, correctly rounded.
FOLDNORM_INLINE float quotient(float common, float either) {
#ifdef __CUDA_ARCH__
  // One correction is enough: a quotient of small integers is never close to a tie.
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(either));
  const float guess = common * inverse;
  return multiply_add(multiply_add(-guess, either, common), inverse, guess);
#else
  return common / either;
#endif
}

FOLDNORM_INLINE float score_of(BitCounts bits, float empty) {
  const float score = quotient(static_cast<float>(bits.common), static_cast<float>(bits.either));
  return bits.either == 0 ? empty : score;
}

FOLDNORM_INLINE float score_of(WeightedCounts bits, float empty) {
  return bits.either == 0 ? empty : static_cast<float>(bits.common / bits.either);
}

// Larger for a higher score, and then for a lower index. No two targets share one, and none has 0.
using Rank = std::uint64_t;

FOLDNORM_INLINE Rank rank_of(float score, std::uint32_t index) {
  const float unsigned_zero = score + 0.0F;
  std::uint32_t bits = 0;
  std::memcpy(&bits, &unsigned_zero, sizeof(bits));
  return Rank{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | ~index;
}

FOLDNORM_INLINE float score_in(Rank rank) {
  auto bits = static_cast<std::uint32_t>(rank >> 32);
  bits = bits >> 31 != 0 ? bits ^ 1U << 31 : ~bits;
  float score = 0;
  std::memcpy(&score, &bits, sizeof(score));
  return score;
}

FOLDNORM_INLINE std::uint32_t index_in(Rank rank) { return ~static_cast<std::uint32_t>(rank); }

// The least fraction that a pair can score and that passes, so that tests are exact in integers.
struct FractionThreshold {
  int numerator = 0;
  int denominator = 1;
  bool passes_empty = false;

  // Descends the Stern-Brocot tree, between a fraction that fails and one that passes.
  FOLDNORM_INLINE explicit FractionThreshold(const FingerprintsWithin& args)
      : numerator(args.threshold > 0 ? 1 : 0), passes_empty(args.pairs.empty >= args.threshold) {
    BitCounts failing = {0, 1};
    while (numerator > 0 && failing.either + denominator <= 8 * args.pairs.bytes) {
      const BitCounts between = {failing.common + numerator, failing.either + denominator};
      if (static_cast<double>(between.common) / between.either < args.threshold) {
        failing = between;
      } else {
        numerator = between.common;
        denominator = between.either;
      }
    }
  }

  [[nodiscard]] FOLDNORM_INLINE float score() const {
    return score_of(BitCounts{numerator, denominator}, 0);
  }

  [[nodiscard]] FOLDNORM_INLINE bool is_reached(BitCounts bits) const {
    return bits.either == 0 ? passes_empty : bits.common * denominator >= numerator * bits.either;
  }
};

struct WeightedThreshold {
  double least;
  bool passes_empty;

  FOLDNORM_INLINE explicit WeightedThreshold(const FingerprintsWithin& args)
      : least(args.threshold), passes_empty(args.pairs.empty >= args.threshold) {}

  [[nodiscard]] FOLDNORM_INLINE float score() const { return static_cast<float>(least); }

  [[nodiscard]] FOLDNORM_INLINE bool is_reached(WeightedCounts bits) const {
    return bits.either == 0 ? passes_empty : bits.common / bits.either >= least;
  }
};

// A metric turns counts of bits into a fraction, and gives the scans their filter: a pair can reach
// a score only if common >= least_share(score) * (query_part(of_query) + target_part(of_target)).
// The share is a little low, which covers every rounding, and is 0 where it would rule out little.
inline constexpr float kLeastUsefulShare = 0.5F / (8 * kMaxFingerprintBytes);
inline constexpr float kBelowRoundings = 1 - 0x1p-18F;

// In integers and float32, which GPUs are quickest at.
struct TanimotoMetric {
  using Counts = BitCounts;
  using Threshold = FractionThreshold;

  static FOLDNORM_INLINE Counts counts(int common, int of_query, int of_target) {
    return {common, of_query + of_target - common};
  }

  static FOLDNORM_INLINE float least_share(float score) {
    if (!(score > kLeastUsefulShare)) return 0;
    const float possible = score < 1 ? score : 1;
    return possible / (1 + possible) * kBelowRoundings;
  }

  static FOLDNORM_INLINE float query_part(int bits) { return static_cast<float>(bits); }
  static FOLDNORM_INLINE float target_part(int bits) { return static_cast<float>(bits); }
};

// Any other weights, whose sums need a double's digits.
class TverskyMetric {
 public:
  using Counts = WeightedCounts;
  using Threshold = WeightedThreshold;

  explicit TverskyMetric(BitWeights weights)
      : weights_(weights),
        alpha_plus_beta_((weights.query_only + weights.target_only) / weights.common),
        query_scale_(2 * weights.query_only / (weights.query_only + weights.target_only)),
        target_scale_(2 * weights.target_only / (weights.query_only + weights.target_only)) {}

  // Fused by hand, so that every compiler rounds alike.
  [[nodiscard]] FOLDNORM_INLINE Counts counts(int common, int of_query, int of_target) const {
    const double both = weights_.common * common;
    const double query =
        std::fma(weights_.query_only, static_cast<double>(of_query - common), both);
    return {both, std::fma(weights_.target_only, static_cast<double>(of_target - common), query)};
  }

  [[nodiscard]] FOLDNORM_INLINE float least_share(float score) const {
    if (!(score > 0)) return 0;
    // Lowered first as well: small weights magnify the rounding of a score near 1.
    const float possible = (score < 1 ? score : 1) * kBelowRoundings;
    const float unshared = possible * alpha_plus_beta_;
    const float share = unshared / (2 * (1 - possible + unshared)) * kBelowRoundings;
    return share > kLeastUsefulShare ? share : 0;
  }

  [[nodiscard]] FOLDNORM_INLINE float query_part(int bits) const {
    return query_scale_ * static_cast<float>(bits);
  }
  [[nodiscard]] FOLDNORM_INLINE float target_part(int bits) const {
    return target_scale_ * static_cast<float>(bits);
  }

 private:
  BitWeights weights_;
  float alpha_plus_beta_;
  float query_scale_;
  float target_scale_;
};

template <class Body>
void with_metric(const FingerprintPairs& pairs, Body body) {
  const BitWeights& weights = pairs.weights;
  if (weights.query_only == weights.common && weights.target_only == weights.common)
    return body(TanimotoMetric());
  body(TverskyMetric(weights));
}

FOLDNORM_INLINE const unsigned char* row_of(const Fingerprints& set, std::int64_t row) {
  return static_cast<const unsigned char*>(set.data) + row * set.stride;
}

FOLDNORM_INLINE bool is_own(const FingerprintPairs& pairs, std::int64_t query,
                            std::int64_t target) {
  return pairs.first_own >= 0 && pairs.first_own + query == target;
}

}  // namespace foldnorm
