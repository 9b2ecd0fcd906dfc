// Folds the segments of a table in shared memory, and partial statistics in a kernel of its own.
// plan/segments.h has the terms. Blocks have one dimension, and entries may be empty.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/team_fold.cuh"
#include "cuda/unrolled.cuh"
#include "plan/segments.h"

namespace foldnorm::cuda {

using plan::Segments;

__device__ __forceinline__ int operator/(int number, plan::SmallDivisor divisor) {
  return static_cast<int>(__umulhi(2 * number, divisor.inverse));
}

template <int N>
__device__ __forceinline__ Sums<N> merge_any(const Sums<N>& a, const Sums<N>& b) {
  return merge(a, b);
}

__device__ __forceinline__ Moments merge_any(Moments a, const Moments& b) {
  if (a.count == 0) a.mean = b.mean;
  return merge(a, b);
}

// Applies move(float) to each part of an entry.
template <class Entry, class Move>
__device__ __forceinline__ Entry moved(const Entry& entry, Move move) {
  float parts[sizeof(Entry) / sizeof(float)];
  std::memcpy(parts, &entry, sizeof(entry));
#pragma unroll
  for (float& part : parts) part = move(part);
  Entry result;
  std::memcpy(&result, parts, sizeof(result));
  return result;
}

__device__ __forceinline__ float4* slots_at(int room) {
  return reinterpret_cast<float4*>(shared_memory() + room);
}

template <class Entry>
__device__ __forceinline__ void put_entry(float4* table, const Segments& segments, int index,
                                          const Entry& entry) {
  table[index + index / segments.gaps] = to_slot(entry);
}

// Calls take(segment, lane, total) in each of a segment's lanes. The whole block calls this.
template <class Entry, class Take>
__device__ __forceinline__ void fold_segments(const float4* table, const Segments& segments,
                                              Take take) {
  const int lanes = segments.lanes;
  const int shift = log2_of(lanes);
  const int lane = threadIdx.x & (lanes - 1);
  const int in_warp = threadIdx.x % kWarp >> shift;
#pragma unroll 1
  for (int segment = threadIdx.x >> shift; segment - in_warp < segments.count;
       segment += blockDim.x >> shift) {
    const int end = segment < segments.count ? (segment + 1) * segments.length : 0;
    Entry total = {};
#pragma unroll 2
    for (int i = segment * segments.length + lane; i < end; i += lanes)
      total = merge_any(total, from_slot<Entry>(table[i + i / segments.gaps]));
    for_each_distance(lanes, [&](int distance) {
      total = merge_any(total, moved(total, [&](float part) {
                          return __shfl_xor_sync(kAllLanes, part, distance);
                        }));
    });
    if constexpr (std::is_same_v<Entry, Moments>) total = share(total, lanes);
    if (end > 0) take(segment, lane, total);
  }
}

// How an entry lies in global memory.
template <class Entry>
struct alignas(sizeof(Entry) <= 8 ? 8 : 16) Partial {
  Entry entry;
};

// Calls finish(job, row, total) in one thread for each row.
template <class Entry, class Finish>
__global__ void __launch_bounds__(1024)
    merge_partials(const Partial<Entry>* partials, const __grid_constant__ plan::MergePlan plan,
                   const __grid_constant__ Finish finish) {
  constexpr int kInFlight = 4;
  let_next_kernel_start();
  const int which = blockIdx.x < plan.jobs[0].blocks ? 0 : 1;
  const plan::MergeJob& job = plan.jobs[which];
  const Segments& table = job.table;
  const std::int64_t first_row =
      std::int64_t{blockIdx.x - which * plan.jobs[0].blocks} * table.count;
  const int segment = threadIdx.x & (table.count - 1);
  const unsigned own = threadIdx.x >> log2_of(table.count);
  const std::int64_t row = min(first_row + segment, job.rows - 1);
  const std::int64_t outer = row / job.rows_in_outer;
  const std::int64_t pitch = std::int64_t{job.rows_in_outer} * job.width;
  partials += outer * (job.depth - 1) * pitch + row * job.width;
  const unsigned count = job.depth * job.width;
  await_previous_kernel();

  Entry total = {};
#pragma unroll 1
  for (unsigned first = own; first < count; first += kInFlight * table.length) {
    Partial<Entry> parts[kInFlight] = {};
    unrolled<kInFlight>([&](int k) {
      const unsigned i = first + k * table.length;
      if (i < count) parts[k] = partials[i / job.width * pitch + i % job.width];
    });
    total = merge_any(total, merge_any(merge_any(parts[0].entry, parts[1].entry),
                                       merge_any(parts[2].entry, parts[3].entry)));
  }
  put_entry(slots_at(0), table, segment * table.length + own, total);
  __syncthreads();
  fold_segments<Entry>(slots_at(0), table, [&](int index, int lane, const Entry& merged) {
    if (lane == 0 && first_row + index < job.rows) finish(which, first_row + index, merged);
  });
}

template <class Entry, class Finish>
void launch_merge(const Partial<Entry>* partials, const plan::MergePlan& plan, Finish finish,
                  bool overlaps, const Context& context) {
  if (plan.blocks() == 0) return;
  launch<merge_partials<Entry, Finish>>(
      {.grid = dim3(plan.blocks()),
       .block = dim3(plan.threads),
       .shared_bytes = std::max(plan.jobs[0].table.bytes(), plan.jobs[1].table.bytes()),
       .overlaps = overlaps},
      context, partials, plan, finish);
}

}  // namespace foldnorm::cuda
