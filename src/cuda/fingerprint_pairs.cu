// Every pair's score, and the pairs that reach a threshold.
#include "cuda/fingerprint_scan.cuh"

namespace foldnorm::cuda {
namespace {

struct StoreScores {
  static constexpr bool kFilters = false;
  float* scores;
  unsigned targets;
  float empty;

  __device__ __forceinline__ void take(const Pair& pair) const {
    const float score = score_of(pair.bits, empty);
    if (pair.exists)
      scores[std::uint64_t{targets} * static_cast<unsigned>(pair.query) + pair.target] = score;
  }
};

struct ListMatches {
  static constexpr bool kFilters = true;
  FingerprintsWithin args;
  Threshold threshold;
  float empty;

  [[nodiscard]] __device__ __forceinline__ Rank bound(int /*query*/) const {
    return rank_of(threshold.score(), 0);
  }

  __device__ __forceinline__ void take(const Pair& pair) const {
    const bool matches = pair.exists && threshold.is_reached(pair.bits) &&
                         !is_own(args.pairs, pair.query, pair.target);
    const auto place = place_in_list(reinterpret_cast<unsigned long long*>(args.count), matches);
    if (!matches || place >= args.capacity) return;
    args.found[place] = pair.query * args.pairs.targets.count + pair.target;
    args.scores[place] = score_of(pair.bits, empty);
  }
};

}  // namespace

void run(const FingerprintScores& args, const plan::ScanPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  const StoreScores sink = {args.scores, static_cast<unsigned>(args.pairs.targets.count),
                            static_cast<float>(args.pairs.empty)};
  launch_scan(args.pairs, plan.scan, sink, context);
}

void run(const FingerprintsWithin& args, const plan::ScanPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  clear(args.count, sizeof(*args.count), context);
  const ListMatches sink = {args, Threshold(args), static_cast<float>(args.pairs.empty)};
  launch_scan(args.pairs, plan.scan, sink, context);
}

}  // namespace foldnorm::cuda
