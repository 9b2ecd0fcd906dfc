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

// A block gathers a group's scores, and each warp writes a query's in whole cache lines. Warps that
// write their own tiles take a third longer, and 2.5 times as long if rows are not aligned.
template <int kHeld>
__global__ void __launch_bounds__(plan::scan_threads(kHeld), 1)
    store_scores(const __grid_constant__ FingerprintPairs pairs,
                 const __grid_constant__ plan::Scan scan,
                 const __grid_constant__ StoreScores sink) {
  using Tile = TargetTile<kHeld>;
  constexpr unsigned kWarps = plan::scan_threads(kHeld) / kWarp;
  constexpr int kWidth = kWarps * Tile::kTargets;
  constexpr int kPitch = plan::score_pitch(kHeld);
  const QueryBlock queries(pairs, scan);
  queries.load(pairs, sink);
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  int turn = 0;  // two tables take turns, so that one barrier is enough

#pragma unroll 1
  for (unsigned first = blockIdx.y * kWidth; first < sink.targets; first += gridDim.y * kWidth) {
    const Tile tile(pairs, scan, first + warp * Tile::kTargets);
    const int width = min(sink.targets - first, kWidth);
    int of_targets[2 * Tile::kEights];
    unrolled<2 * Tile::kEights>([&](int i) {
      of_targets[i] = __shfl_sync(kWholeWarp, tile.bits, i / 2 * 8 + lane % 4 * 2 + i % 2);
    });
#pragma unroll 1
    for (int group = 0; group < queries.count; group += kGroupQueries, turn ^= 1) {
      float* table = reinterpret_cast<float*>(queries.end()) + turn * kGroupQueries * kPitch;
      int common[Tile::kEights][4] = {};
      tile.meet_group(queries.operands(group) + lane, common);
      unrolled<2>([&](int half) {
        const int of_query = queries.bits()[group + lane / 4 + 8 * half];
        float* to = table + (lane / 4 + 8 * half) * kPitch + warp * Tile::kTargets + lane % 4 * 2;
        unrolled<Tile::kEights>([&](int j) {
          const auto score = [&](int i) {
            return score_of(bit_counts(common[j][2 * half + i], of_query, of_targets[2 * j + i]),
                            sink.empty);
          };
          *reinterpret_cast<float2*>(to + 8 * j) = {score(0), score(1)};
        });
      });
      __syncthreads();
#pragma unroll 1
      for (int query = warp; query < min(kGroupQueries, queries.count - group); query += kWarps) {
        float* to =
            sink.scores +
            std::uint64_t{sink.targets} * static_cast<unsigned>(queries.first + group + query) +
            first;
        const int own =
            lane - static_cast<int>(reinterpret_cast<std::uintptr_t>(to) / sizeof(float) % kWarp);
        const float* from = table + query * kPitch + own;
        to += own;
        unrolled<kWidth / kWarp + 1>([&](int i) {
          if ((i > 0 || own >= 0) && own < width - i * kWarp) to[i * kWarp] = from[i * kWarp];
        });
      }
    }
  }
}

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
  if (!plan.scan.uses_mma) return launch_scan(args.pairs, plan.scan, sink, context);
  with_index<plan::kChunkVariants>(plan.scan.variant, [&](auto variant) {
    launch<store_scores<1 << decltype(variant)::value>>(scan_launch(plan.scan), context, args.pairs,
                                                        plan.scan, sink);
  });
}

void run(const FingerprintsWithin& args, const plan::ScanPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  clear(args.count, sizeof(*args.count), context);
  const ListMatches sink = {args, Threshold(args), static_cast<float>(args.pairs.empty)};
  launch_scan(args.pairs, plan.scan, sink, context);
}

}  // namespace foldnorm::cuda
