// Counts the common bits of queries and targets, and hands them to a sink. fingerprints/plan/plan.h
// has the terms. After the queries are loaded, no warp waits for another.
//
// A Sink has a metric; kFilters; bound(query), which gives the Rank that a pair needs if it
// filters; and take(pair), which a whole warp calls with one query and a target in each lane.
#pragma once

#include "fingerprints/cuda/operands.cuh"

namespace foldnorm::cuda {

template <class Metric>
struct Pair {
  int query;
  int target;
  int position;  // of the target in the sample
  bool exists;
  typename Metric::Counts bits;
  Rank bound;
};

// Calls take(query, common bits with this lane's target) for the queries that may have a result.
template <int kHeld, class Metric, class Take>
__device__ __forceinline__ void meet_by_mma(const TargetTile<kHeld>& tile,
                                            const QueryBlock& queries, const Metric& metric,
                                            [[maybe_unused]] Take take) {
  constexpr int kEights = TargetTile<kHeld>::kEights;
  constexpr int kPitch = plan::table_pitch(kHeld);
  const int lane = threadIdx.x % kWarp;
  int* table = queries.end() + threadIdx.x / kWarp * kGroupQueries * kPitch;
  float lowered[kEights][2];
  unrolled<2 * kEights>([&](int i) {
    const float own = metric.target_part(tile.bits) * -Filter::kUnit;
    lowered[i / 2][i % 2] = __shfl_sync(kWholeWarp, own, i / 2 * 8 + lane % 4 * 2 + i % 2);
  });

#pragma unroll 1
  for (int first = 0; first < queries.count; first += kGroupQueries) {
    int common[kEights][4] = {};
    tile.meet_group(queries.operands(first) + lane, common);
    bool passes[2] = {};
    unrolled<2>([&](int half) {
      const Filter filter = queries.filters()[first + lane / 4 + 8 * half];
      unrolled<2 * kEights>([&](int i) {
        passes[half] |= __fmaf_rn(__int_as_float(common[i / 2][2 * half + i % 2]), filter.gain,
                                  lowered[i / 2][i % 2]) >= filter.least;
      });
    });
    if (!__any_sync(kWholeWarp, passes[0] || passes[1])) continue;

    // Through the table, a lane gets all the counts of its own target.
    __syncwarp();
    unrolled<2 * kEights>([&](int i) {
      int* to = table + (lane / 4 + i % 2 * 8) * kPitch + i / 2 * 8 + lane % 4 * 2;
      *reinterpret_cast<int2*>(to) = {common[i / 2][i % 2 * 2], common[i / 2][i % 2 * 2 + 1]};
    });
    __syncwarp();
    const int* column = table + lane % TargetTile<kHeld>::kTargets;
#if __CUDA_ARCH__ >= 800
    const unsigned own = ((passes[0] ? 1 : 0) | (passes[1] ? 1 << 8 : 0)) << lane / 4;
    for (unsigned left = __reduce_or_sync(kWholeWarp, own); left != 0; left &= left - 1) {
      const int query = __ffs(left) - 1;
      take(first + query, column[query * kPitch]);
    }
#endif
  }
}

template <int kHeld, bool kUsesMma, class Sink>
__global__ void __launch_bounds__(plan::scan_threads(kHeld), 1)
    scan_fingerprints(const __grid_constant__ FingerprintPairs pairs,
                      const __grid_constant__ plan::Scan scan, const __grid_constant__ Sink sink) {
  constexpr unsigned kTargets = TargetTile<kHeld>::kTargets;
  constexpr unsigned kWarps = plan::scan_threads(kHeld) / kWarp;
  const QueryBlock queries(pairs, scan);
  await_previous_kernel();
  if (queries.count <= 0) return;  // the last batch of a top-k may be short
  queries.load(pairs, sink);
#pragma unroll 1
  for (unsigned first = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kTargets;
       first < scan.sample_size; first += gridDim.y * kWarps * kTargets) {
    const TargetTile<kHeld> tile(pairs, scan, first);
    const auto take = [&](int query, int common) {
      sink.take({queries.first + query, tile.target, tile.position, tile.exists,
                 sink.metric.counts(common, queries.bits()[query], tile.bits),
                 Sink::kFilters ? queries.bounds()[query] : 0});
    };
    if constexpr (kUsesMma) {
      meet_by_mma(tile, queries, sink.metric, take);
    } else {
#pragma unroll 1
      for (int query = 0; query < queries.count; ++query)
        take(query, tile.meet_query(queries.operands(query), query % kGroupQueries));
    }
  }
}

inline Launch scan_launch(const plan::Scan& scan) {
  return {.grid = dim3(scan.parts, scan.pieces),
          .block = dim3(plan::scan_threads(1 << scan.variant)),
          .shared_bytes = scan.shared_bytes,
          .overlaps = scan.overlaps_launches};
}

// A sink that takes every pair is served only by popcount.
template <class Sink>
void launch_scan(const FingerprintPairs& pairs, const plan::Scan& scan, const Sink& sink,
                 const Context& context) {
  if (scan.parts == 0) return;
  with_index<plan::kChunkVariants>(scan.variant, [&](auto variant) {
    with_index<Sink::kFilters ? 2 : 1>(scan.uses_mma ? 1 : 0, [&](auto mma) {
      launch<scan_fingerprints<1 << decltype(variant)::value, decltype(mma)::value == 1, Sink>>(
          scan_launch(scan), context, pairs, scan, sink);
    });
  });
}

// This lane's place in a list, to which the lanes that `want` one are added. The whole warp calls
// this.
template <class Count>
__device__ __forceinline__ Count place_in_list(Count* length, bool wants) {
  const unsigned wanting = __ballot_sync(kWholeWarp, wants);
  if (wanting == 0) return 0;
  const unsigned lane = threadIdx.x % kWarp;
  const Count first = lane == 0 ? atomicAdd(length, __popc(wanting)) : 0;
  return __shfl_sync(kWholeWarp, first, 0) + __popc(wanting & ((1U << lane) - 1));
}

}  // namespace foldnorm::cuda
