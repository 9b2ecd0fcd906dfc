// Folds the segments of a table in shared memory, and partial statistics in a kernel of its own.
// common/plan/segments.h has the terms. Blocks have one dimension, and entries may be empty.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/team_fold.cuh"
#include "common/cuda/unrolled.cuh"
#include "common/plan/segments.h"

namespace foldnorm::cuda {

using plan::Segments;

__device__ __forceinline__ unsigned operator/(unsigned number, plan::Divisor divisor) {
  return (__umulhi(number, divisor.magic) + number) >> divisor.shift;
}

template <int N>
__device__ __forceinline__ Sums<N> merge_any(const Sums<N>& a, const Sums<N>& b) {
  return merge(a, b);
}

__device__ __forceinline__ Moments merge_any(Moments a, const Moments& b) {
  if (a.count == 0) a.mean = b.mean;
  return merge(a, b);
}

// Merges get(i) for i from `first` by `step` below `end`, with four on their way at a time.
template <class Entry, class Get>
__device__ __forceinline__ Entry merge_range(unsigned first, unsigned step, unsigned end, Get get) {
  if (first + step >= end) return first < end ? get(first) : Entry{};
  Entry total = {};
#pragma unroll 1
  for (; first < end; first += 4 * step) {
    Entry parts[4] = {};
    unrolled<4>([&](int k) {
      if (first + k * step < end) parts[k] = get(first + k * step);
    });
    total =
        merge_any(total, merge_any(merge_any(parts[0], parts[1]), merge_any(parts[2], parts[3])));
  }
  return total;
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

// Calls take(segment, lane, total) in each of a segment's lanes, where get(segment, index among all
// segments' entries) gives an entry. The whole block calls this.
template <class Entry, class Get, class Take>
__device__ __forceinline__ void fold_entries(const Segments& segments, Get get, Take take) {
  const int lanes = segments.lanes;
  const int shift = log2_of(lanes);
  const int lane = threadIdx.x & (lanes - 1);
  const int in_warp = threadIdx.x % kWarp >> shift;
#pragma unroll 1
  for (int segment = threadIdx.x >> shift; segment - in_warp < segments.count;
       segment += blockDim.x >> shift) {
    const int end = segment < segments.count ? (segment + 1) * segments.length : 0;
    Entry total = merge_range<Entry>(segment * segments.length + lane, lanes, end,
                                     [&](unsigned i) { return get(segment, i); });
    for_each_distance(lanes, [&](int distance) {
      total = merge_any(total, moved(total, [&](float part) {
                          return __shfl_xor_sync(kAllLanes, part, distance);
                        }));
    });
    if constexpr (std::is_same_v<Entry, Moments>) total = share(total, lanes);
    if (end > 0) take(segment, lane, total);
  }
}

template <class Entry, class Take>
__device__ __forceinline__ void fold_segments(const float4* table, const Segments& segments,
                                              Take take) {
  fold_entries<Entry>(
      segments,
      [&](int /*segment*/, unsigned i) { return from_slot<Entry>(table[i + i / segments.gaps]); },
      take);
}

// How an entry lies in global memory.
template <class Entry>
struct alignas(sizeof(Entry) <= 8 ? 8 : 16) Partial {
  Entry entry;
};

// Calls finish(job, row, total) in one thread for each row. If there is a finish.share(job, index
// among all partials, entry), what that returns is merged in the entry's place.
template <class Entry, class Finish>
__global__ void __launch_bounds__(1024)
    merge_partials(const Partial<Entry>* partials, const __grid_constant__ plan::MergePlan plan,
                   const __grid_constant__ Finish finish, bool is_last) {
  if (!is_last) let_next_kernel_start();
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
  const std::int64_t first = outer * (job.depth - 1) * pitch + row * job.width;
  partials += first;
  const unsigned count = job.depth * job.width;
  await_previous_kernel();

  const Entry total = merge_in_runs(count, table.length, [&](unsigned begin, unsigned end) {
    return merge_range<Entry>(begin + own, table.length, end, [&](unsigned i) {
      const unsigned depth = i / job.by_width;
      const std::int64_t index = depth * pitch + (i - depth * job.width);
      const Partial<Entry> partial = partials[index];
      if constexpr (requires { &Finish::share; }) {
        return finish.share(which, first + index, partial.entry);
      } else {
        return partial.entry;
      }
    });
  });
  if (table.length == 1) {
    if (first_row + segment < job.rows) finish(which, row, total);
    return;
  }
  put_entry(slots_at(0), table, segment * table.length + own, total);
  __syncthreads();
  fold_segments<Entry>(slots_at(0), table, [&](int index, int lane, const Entry& merged) {
    if (lane == 0 && first_row + index < job.rows) finish(which, first_row + index, merged);
  });
}

template <class Entry, class Finish>
void launch_merge(const Partial<Entry>* partials, const plan::MergePlan& plan, Finish finish,
                  bool overlaps, const Context& context, bool is_last = true) {
  if (plan.blocks() == 0) return;
  launch<merge_partials<Entry, Finish>>(
      {.grid = dim3(plan.blocks()),
       .block = dim3(plan.threads),
       .shared_bytes = std::max(plan.jobs[0].table.bytes(), plan.jobs[1].table.bytes()),
       .overlaps = overlaps},
      context, partials, plan, finish, is_last);
}

}  // namespace foldnorm::cuda
