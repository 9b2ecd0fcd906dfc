// Scores, ranks and thresholds of bit fingerprints, from their counts of set bits.
#pragma once

#include <cstring>

#include "common/portable.h"
#include "foldnorm/fingerprints.h"

namespace foldnorm {

struct BitCounts {
  int common;
  int either;
};

FOLDNORM_INLINE BitCounts bit_counts(int common, int of_query, int of_target) {
  return {common, of_query + of_target - common};
}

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

// A pair can reach `score` only if common >= share * (of_query + of_target). The share is a little
// low, which covers every rounding, and is 0 where no pair can be ruled out.
FOLDNORM_INLINE float least_share(float score) {
  if (!(score > 0.5F / (8 * kMaxFingerprintBytes))) return 0;
  const float possible = score < 1 ? score : 1;
  return possible / (1 + possible) * (1 - 0x1p-18F);
}

// The least fraction that a pair can score and that passes, so that tests are exact in integers.
struct Threshold {
  int numerator = 0;
  int denominator = 1;
  bool passes_empty = false;

  Threshold() = default;

  // Descends the Stern-Brocot tree, between a fraction that fails and one that passes.
  FOLDNORM_INLINE explicit Threshold(const FingerprintsWithin& args)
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
    return score_of({numerator, denominator}, 0);
  }

  [[nodiscard]] FOLDNORM_INLINE bool is_reached(BitCounts bits) const {
    return bits.either == 0 ? passes_empty : bits.common * denominator >= numerator * bits.either;
  }
};

FOLDNORM_INLINE const unsigned char* row_of(const Fingerprints& set, std::int64_t row) {
  return static_cast<const unsigned char*>(set.data) + row * set.stride;
}

FOLDNORM_INLINE bool is_own(const FingerprintPairs& pairs, std::int64_t query,
                            std::int64_t target) {
  return pairs.first_own >= 0 && pairs.first_own + query == target;
}

}  // namespace foldnorm
