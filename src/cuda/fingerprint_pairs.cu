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

// A warp writes `width` scores, of at most kWidth, each store within one cache line.
template <int kWidth>
__device__ __forceinline__ void write_row(float* to, const float* from, int width) {
  constexpr int kInPack = plan::kPackBytes / sizeof(float);
  const int lane = threadIdx.x % kWarp;
  const int skipped =
      static_cast<int>(reinterpret_cast<std::uintptr_t>(to) / sizeof(float) % kWarp);
  if (kWidth >= kInPack * kWarp && width == kWidth && skipped % kInPack == 0) {
    unrolled<kWidth / kInPack / kWarp>([&](int i) {
      reinterpret_cast<float4*>(to)[i * kWarp + lane] =
          reinterpret_cast<const float4*>(from)[i * kWarp + lane];
    });
    return;
  }
  const int own = lane - skipped;
  to += own;
  from += own;
  if (width == kWidth) {
    const int ends = own < 0 ? kWidth : 0;
    to[ends] = from[ends];
    unrolled<kWidth / kWarp - 1>([&](int i) { to[(i + 1) * kWarp] = from[(i + 1) * kWarp]; });
  } else {
    for (int i = own < 0 ? kWarp : 0; own + i < width; i += kWarp) to[i] = from[i];
  }
}

// A block gathers a group's scores, and each warp writes a query's in whole cache lines. Warps that
// write their own tiles take twice as long if rows are not aligned.
template <int kHeld>
__global__ void __launch_bounds__(plan::scan_threads(kHeld), 1)
    store_scores(const __grid_constant__ FingerprintPairs pairs,
                 const __grid_constant__ plan::Scan scan,
                 const __grid_constant__ StoreScores sink) {
  using Tile = TargetTile<kHeld>;
  // Counts are read as denormals and all scaled alike, since a conversion takes longer.
  constexpr float kFromDenormal = 0x1p127F;
  constexpr float kUnit = 0x1p-22F;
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
    const bool has_empty = __any_sync(kWholeWarp, tile.bits == 0);
    float of_targets[2 * Tile::kEights];
    unrolled<2 * Tile::kEights>([&](int i) {
      of_targets[i] = __shfl_sync(kWholeWarp, static_cast<float>(tile.bits) * kUnit,
                                  i / 2 * 8 + lane % 4 * 2 + i % 2);
    });
#pragma unroll 1
    for (int group = 0; group < queries.count; group += kGroupQueries, turn ^= 1) {
      float* table = reinterpret_cast<float*>(queries.end()) + turn * kGroupQueries * kPitch;
      int common[Tile::kEights][4] = {};
      tile.meet_group(queries.operands(group) + lane, common);
      const auto score_all = [&](auto checks) {
        unrolled<2>([&](int half) {
          const auto of_query =
              static_cast<float>(queries.bits()[group + lane / 4 + 8 * half]) * kUnit;
          float* to = table + (lane / 4 + 8 * half) * kPitch + warp * Tile::kTargets + lane % 4 * 2;
          unrolled<Tile::kEights>([&](int j) {
            const auto score = [&](int i) {
              const float both = __int_as_float(common[j][2 * half + i]) * kFromDenormal;
              const float either = of_query + of_targets[2 * j + i] - both;
              return checks && either == 0 ? sink.empty : quotient(both, either);
            };
            *reinterpret_cast<float2*>(to + 8 * j) = {score(0), score(1)};
          });
        });
      };
      has_empty ? score_all(std::true_type{}) : score_all(std::false_type{});
      __syncthreads();
#pragma unroll 1
      for (int query = warp; query < min(kGroupQueries, queries.count - group); query += kWarps) {
        const unsigned row = queries.first + group + query;
        write_row<kWidth>(sink.scores + std::uint64_t{sink.targets} * row + first,
                          table + query * kPitch, width);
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
