// Tanimoto, Dice or Tversky between two sets of bit fingerprints, correctly rounded to float32.
// Results are the same on every device.
#pragma once

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

inline constexpr int kMaxFingerprintBytes = 2048;

// Fewer than 2^31 rows, `stride` bytes apart. They need no alignment, and must not overlap.
struct Fingerprints {
  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t stride = 0;
};

// A score is the weight of a pair's common bits over the weight of all its set bits. So Tanimoto is
// {1, 1, 1}, Dice {2, 1, 1}, and Tversky's 0.7 and 0.3 are {10, 7, 3}. Whole numbers keep the sums,
// and with them ties and thresholds, exact.
struct BitWeights {
  double common = 1;       // from 1 to 2^32
  double query_only = 1;   // from 0 to 2^20 times `common`
  double target_only = 1;  // likewise, but not both 0
};

struct FingerprintPairs {
  int bytes = 0;  // of each fingerprint
  Fingerprints queries = {};
  Fingerprints targets = {};
  double empty = 0;  // the score where the weight of all set bits is 0
  // Searches only. If not negative, query q is target `first_own + q`, and that pair is left out.
  std::int64_t first_own = -1;
  BitWeights weights = {};
};

// Every pair's score.
struct FingerprintScores {
  FingerprintPairs pairs;
  float* scores = nullptr;  // [query][target]
};

// Each query's best targets: by falling score, and then by rising index.
struct FingerprintTopK {
  FingerprintPairs pairs;
  std::int64_t k = 0;               // at most the targets that a query has
  float* scores = nullptr;          // [query][k]
  std::int64_t* indices = nullptr;  // [query][k]
};

// The pairs whose score, as a double, is `threshold` or more, in no particular order. If there are
// more than `capacity`, only that many are stored, and `count` still has them all.
struct FingerprintsWithin {
  FingerprintPairs pairs;
  double threshold = 0;  // from 0 to 1
  std::int64_t capacity = 0;
  std::int64_t* found = nullptr;  // query * targets.count + target
  float* scores = nullptr;
  std::int64_t* count = nullptr;  // on the device, like all else
};

FOLDNORM_DECLARE_OPERATOR(FingerprintScores);
FOLDNORM_DECLARE_OPERATOR(FingerprintTopK);
FOLDNORM_DECLARE_OPERATOR(FingerprintsWithin);

}  // namespace foldnorm
