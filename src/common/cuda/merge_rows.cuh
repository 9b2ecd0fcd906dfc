// The second stage of a split row: merges its partial statistics in a fixed order. A kernel of its
// own needs no completion counter, so it is safe across streams and graph replays.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/team_fold.cuh"

namespace foldnorm::cuda {

// Calls finish(row, total) in one thread for each row. `partials` is [row][count].
template <class Statistic, class Finish>
__global__ void __launch_bounds__(1024)
    merge_rows(const float4* partials, std::int64_t rows, int count, Finish finish, bool is_last) {
  constexpr int kInFlight = 4;
  if (!is_last) let_next_kernel_start();
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const float4* own = partials + min(row, rows - 1) * count;
  await_previous_kernel();

  Statistic total = merge_in_runs(count, blockDim.x, [&](int begin, int end) {
    Statistic run = {};
    for (int first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      Statistic parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * blockDim.x < end)
          parts[i] = from_slot<Statistic>(own[first + i * blockDim.x]);
      }
      const Statistic some = merge(merge(parts[0], parts[1]), merge(parts[2], parts[3]));
      run = first == begin + threadIdx.x ? some : merge(run, some);
    }
    return run;
  });
  total = fold_to_first_thread(total, shared_memory());
  if (threadIdx.x == 0 && row < rows) finish(row, total);
}

template <class Statistic, class Finish>
void launch_merge_rows(const void* partials, std::int64_t rows, int count, Finish finish,
                       bool overlaps, const Context& context, bool is_last = true) {
  const Geometry geometry = plan::merging(rows, count);
  launch<merge_rows<Statistic, Finish>>({.grid = dim3(geometry.row_blocks),
                                         .block = dim3(geometry.threads, geometry.teams),
                                         .shared_bytes = geometry.fold_bytes(),
                                         .overlaps = overlaps},
                                        context, static_cast<const float4*>(partials), rows, count,
                                        finish, is_last);
}

}  // namespace foldnorm::cuda
