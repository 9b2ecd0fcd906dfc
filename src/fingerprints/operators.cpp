// The public functions of the fingerprint searches, and the checks of their arguments.
#include <cmath>

#include "common/entry_points.h"
#include "fingerprints/plan/forced.h"
#include "fingerprints/plan/plan.h"

namespace foldnorm::api {
namespace {

void check_set(const std::string& name, const Fingerprints& set, int bytes) {
  if (set.count < 0 || set.count > std::numeric_limits<std::int32_t>::max())
    refuse("there are " + std::to_string(set.count) + " " + name + ", but must be 0 to 2^31 - 1");
  if (set.count > 0 && set.data == nullptr) refuse(name + " is null");
  if (set.count > 1 && set.stride < bytes) {
    refuse("the stride of " + name + " is " + std::to_string(set.stride) +
           ", but must be at least a fingerprint's " + std::to_string(bytes) + " bytes");
  }
}

void check_weights(const BitWeights& weights) {
  const auto is_in = [](double value, double least, double most) {
    return value >= least && value <= most;
  };
  const double most = 0x1p20 * weights.common;
  if (!is_in(weights.common, 1, 0x1p32) || !is_in(weights.query_only, 0, most) ||
      !is_in(weights.target_only, 0, most) || weights.query_only + weights.target_only == 0) {
    refuse(
        "the weight of common bits must be from 1 to 2^32, and the other two from 0 to 2^20 "
        "times that, but not both 0");
  }
}

bool has_pairs(const FingerprintPairs& pairs) {
  if (pairs.bytes < 1 || pairs.bytes > kMaxFingerprintBytes) {
    refuse("fingerprints have " + std::to_string(pairs.bytes) + " bytes, but must have 1 to " +
           std::to_string(kMaxFingerprintBytes) + ", which is " +
           std::to_string(8 * kMaxFingerprintBytes) + " bits");
  }
  check_weights(pairs.weights);
  check_set("queries", pairs.queries, pairs.bytes);
  check_set("targets", pairs.targets, pairs.bytes);
  if (pairs.first_own >= 0 && pairs.first_own > pairs.targets.count - pairs.queries.count)
    refuse("first_own puts queries beyond the last target");
  return pairs.queries.count > 0 && pairs.targets.count > 0;
}

void need(const char* name, const void* result) {
  if (result == nullptr) refuse(std::string(name) + " is null");
}

}  // namespace

template <>
bool has_work(const FingerprintScores& args) {
  if (!has_pairs(args.pairs)) return false;
  need("scores", args.scores);
  return true;
}

template <>
bool has_work(const FingerprintTopK& args) {
  has_pairs(args.pairs);
  if (std::isnan(args.pairs.empty)) refuse("empty is NaN, which cannot be ranked");
  if (args.pairs.queries.count == 0 || args.k == 0) return false;
  const std::int64_t most = args.pairs.targets.count - (args.pairs.first_own >= 0 ? 1 : 0);
  if (args.k < 0 || args.k > most)
    refuse("k is " + std::to_string(args.k) + ", but must be from 0 to " + std::to_string(most));
  need("scores", args.scores);
  need("indices", args.indices);
  return true;
}

// There is always the count to write.
template <>
bool has_work(const FingerprintsWithin& args) {
  has_pairs(args.pairs);
  if (std::isnan(args.threshold) || args.threshold < 0 || args.threshold > 1)
    refuse("threshold is " + std::to_string(args.threshold) + ", but must be from 0 to 1");
  if (args.capacity < 0) refuse("capacity is negative");
  need("count", args.count);
  if (args.capacity > 0) {
    need("found", args.found);
    need("scores", args.scores);
  }
  return true;
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(FingerprintScores, FingerprintForced)
FOLDNORM_DEFINE_OPERATOR(FingerprintTopK, FingerprintForced)
FOLDNORM_DEFINE_OPERATOR(FingerprintsWithin, FingerprintForced)

}  // namespace foldnorm
