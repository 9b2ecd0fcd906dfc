// Every pair's score, and the pairs that reach a threshold.
#include "fingerprints/cuda/scan.cuh"

namespace foldnorm::cuda {
namespace {

constexpr int kInPack = plan::kPackBytes / sizeof(float);

__device__ __forceinline__ int floats_into_pack(const float* at) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(at) / sizeof(float) % kInPack);
}

template <class Metric>
struct StoreScores {
  static constexpr bool kFilters = false;
  float* scores;
  unsigned targets;
  float empty;
  Metric metric;

  [[nodiscard]] __device__ __forceinline__ float* row(unsigned query) const {
    return scores + std::uint64_t{targets} * query;
  }

  __device__ __forceinline__ void take(const Pair<Metric>& pair) const {
    const float score = score_of(pair.bits, empty);
    if (pair.exists) row(pair.query)[pair.target] = score;
  }
};

// A warp writes a row of scores, which lies as far into a pack in shared memory as it will at `to`.
// TMA does it while the warp goes on. Ordinary stores would hold up the next MMA's
// loads.
__device__ __forceinline__ void write_row(float* to, const float* from, int width, bool by_engine) {
  const int lane = threadIdx.x % kWarp;
  const int head = min(-floats_into_pack(to) & (kInPack - 1), width);
  const int body = (width - head) & -kInPack;
  if (lane < width - body) {
    const int edge = lane < head ? lane : lane + body;
    to[edge] = from[edge];
  }
  if (!by_engine) {
    for (int i = head + lane * kInPack; i < head + body; i += kWarp * kInPack)
      *reinterpret_cast<float4*>(to + i) = *reinterpret_cast<const float4*>(from + i);
  } else if (lane == 0 && body > 0) {
    FOLDNORM_SM90_ASM(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
            "l"(to + head),
        "r"(shared_address(from + head)), "r"(body * 4) : "memory");
  }
}

// Before a barrier: the engine has read the rows that it was given, and will see what was stored.
__device__ __forceinline__ void settle_with_engine() {
  FOLDNORM_SM90_ASM(
      "fence.proxy.async.shared::cta; cp.async.bulk.wait_group.read 0;" :: : "memory");
}

// A block gathers a group's scores, and each warp writes a query's in one piece. Warps that
// write their own tiles take twice as long if rows are not aligned.
template <int kHeld, class Metric>
__global__ void __launch_bounds__(plan::scan_threads(kHeld), 1)
    store_scores(const __grid_constant__ FingerprintPairs pairs,
                 const __grid_constant__ plan::Scan scan,
                 const __grid_constant__ StoreScores<Metric> sink) {
  using Tile = TargetTile<kHeld>;
  // Tanimoto's counts are read as denormals and all scaled alike, since a conversion takes longer.
  constexpr float kFromDenormal = 0x1p127F;
  constexpr float kUnit = 0x1p-22F;
  constexpr unsigned kWarps = plan::scan_threads(kHeld) / kWarp;
  constexpr int kWidth = kWarps * Tile::kTargets;
  constexpr int kPitch = plan::score_pitch(kHeld);
  const QueryBlock queries(pairs, scan);
  await_previous_kernel();
  queries.load(pairs, sink);
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  // Rows four apart start equally far into a pack, and so do a row's pieces.
  const int shift = floats_into_pack(sink.row(lane / 4));
  const bool is_shifted = floats_into_pack(sink.scores) != 0 || sink.targets % kInPack != 0;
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
      float scores[2][Tile::kEights][2];
      const auto for_each_score = [&](auto body) {
        unrolled<4 * Tile::kEights>([&](int i) { body(i % 2, i / 4, i / 2 % 2); });
      };
      const int* of_queries = queries.bits() + group + lane / 4;
      if constexpr (std::is_same_v<Metric, TanimotoMetric>) {
        const float of_query[] = {static_cast<float>(of_queries[0]) * kUnit,
                                  static_cast<float>(of_queries[8]) * kUnit};
        for_each_score([&](int half, int j, int i) {
          const float both = __int_as_float(common[j][2 * half + i]) * kFromDenormal;
          scores[half][j][i] = quotient(both, of_query[half] + of_targets[2 * j + i] - both);
        });
        if (has_empty) {
          for_each_score([&](int half, int j, int i) {
            if (of_query[half] + of_targets[2 * j + i] == 0) scores[half][j][i] = sink.empty;
          });
        }
      } else {
        for_each_score([&](int half, int j, int i) {
          const auto of_target = static_cast<int>(of_targets[2 * j + i] * (1 / kUnit));
          scores[half][j][i] =
              score_of(sink.metric.counts(common[j][2 * half + i], of_queries[8 * half], of_target),
                       sink.empty);
        });
      }
      float* own = table + lane / 4 * kPitch + shift + warp * Tile::kTargets + lane % 4 * 2;
      if (is_shifted) {
        for_each_score(
            [&](int half, int j, int i) { own[8 * (half * kPitch + j) + i] = scores[half][j][i]; });
      } else {
        for_each_score([&](int half, int j, int i) {
          if (i == 0)
            *reinterpret_cast<float2*>(own + 8 * (half * kPitch + j)) = {scores[half][j][0],
                                                                         scores[half][j][1]};
        });
      }
      settle_with_engine();
      __syncthreads();
#pragma unroll 1
      for (int query = warp; query < min(kGroupQueries, queries.count - group); query += kWarps) {
        float* to = sink.row(queries.first + group + query) + first;
        write_row(to, table + query * kPitch + floats_into_pack(to), width, scan.has_copy_engine);
      }
    }
  }
  FOLDNORM_SM90_ASM("cp.async.bulk.wait_group 0;" :: : "memory");
}

template <class Metric>
struct ListMatches {
  static constexpr bool kFilters = true;
  FingerprintsWithin args;
  typename Metric::Threshold threshold;
  float empty;
  Metric metric;

  [[nodiscard]] __device__ __forceinline__ Rank bound(int /*query*/) const {
    return rank_of(threshold.score(), 0);
  }

  __device__ __forceinline__ void take(const Pair<Metric>& pair) const {
    const bool matches = pair.exists && threshold.is_reached(pair.bits) &&
                         !is_own(args.pairs, pair.query, pair.target);
    const auto place = place_in_list(reinterpret_cast<unsigned long long*>(args.count), matches);
    if (!matches || place >= args.capacity) return;
    args.found[place] = pair.query * args.pairs.targets.count + pair.target;
    args.scores[place] = score_of(pair.bits, empty);
  }
};

}  // namespace

template <>
void run(const FingerprintScores& args, const plan::ScanPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  with_metric(args.pairs, [&]<class Metric>(Metric metric) {
    const StoreScores<Metric> sink = {args.scores, static_cast<unsigned>(args.pairs.targets.count),
                                      static_cast<float>(args.pairs.empty), metric};
    if (!plan.scan.uses_mma) return launch_scan(args.pairs, plan.scan, sink, context);
    with_index<plan::kChunkVariants>(plan.scan.variant, [&](auto variant) {
      launch<store_scores<1 << decltype(variant)::value, Metric>>(scan_launch(plan.scan), context,
                                                                  args.pairs, plan.scan, sink);
    });
  });
}

template <>
void run(const FingerprintsWithin& args, const plan::ScanPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  clear(args.count, sizeof(*args.count), context);
  with_metric(args.pairs, [&]<class Metric>(Metric metric) {
    const ListMatches<Metric> sink = {args, typename Metric::Threshold(args),
                                      static_cast<float>(args.pairs.empty), metric};
    launch_scan(args.pairs, plan.scan, sink, context);
  });
}

}  // namespace foldnorm::cuda
