// A similarity of rows that pass through shared memory: short ragged ones, or ones out of step.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/team_fold.cuh"
#include "common/cuda/tile.cuh"
#include "tanimoto/plan/rows.h"

namespace foldnorm::cuda {

// A block's rows of x and y, one for each team.
template <DType D>
struct TiledPair {
  std::int64_t first_row;
  int rows;
  int skew;
  Tile x;
  Tile y;

  __device__ __forceinline__ TiledPair(const plan::RowTiles& tiles, unsigned block,
                                       std::int64_t all_rows)
      : first_row(std::int64_t{block} * blockDim.y),
        rows(static_cast<int>(min(all_rows - first_row, std::int64_t{blockDim.y}))),
        skew(tiles.skew),
        x(tile(tiles.x, 0)),
        y(tile(tiles.y, tiles.x.shared_bytes)) {
    await_previous_kernel();
    x.start_loading(rows);
    y.start_loading(rows);
    close_copy_group();
  }

  // The block's rows of any operand, `room` bytes into shared memory.
  [[nodiscard]] __device__ __forceinline__ Tile tile(const TileLayout& layout, int room) const {
    return {layout, shared_address(shared_memory()) + room, tile_offset(layout, 0, first_row)};
  }

  [[nodiscard]] __device__ __forceinline__ bool has_row() const { return threadIdx.y < rows; }

  // Waits for the tiles, and calls use(column, x's, y's) for this thread's share of its row.
  template <class Use>
  __device__ __forceinline__ void for_each(int width, Use use) const {
    if (skew == 0) return for_each(width, use, [](int i) { return i; });
    const unsigned start = threadIdx.y * skew % width;
    for_each(width, use, [&](int i) { return min(start + i, start + i - width); });
  }

  template <class Use, class Column>
  __device__ __forceinline__ void for_each(int width, Use use, Column column) const {
    const char* x_row = x.at(threadIdx.y, 0);
    const char* y_row = y.at(threadIdx.y, 0);
    const int step = blockDim.x;
    int i = has_row() ? threadIdx.x : width;
    await_copy_groups(0);
    __syncthreads();
    constexpr int kTogether = 4;
#pragma unroll 1
    for (; i + (kTogether - 1) * step < width; i += kTogether * step) {
      float xs[kTogether];
      float ys[kTogether];
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        xs[k] = load_element<D>(x_row, column(i + k * step));
        ys[k] = load_element<D>(y_row, column(i + k * step));
      }
#pragma unroll
      for (int k = 0; k < kTogether; ++k) use(column(i + k * step), xs[k], ys[k]);
    }
#pragma unroll 1
    for (; i < width; i += step)
      use(column(i), load_element<D>(x_row, column(i)), load_element<D>(y_row, column(i)));
  }
};

template <class Op, DType D, class Results>
__global__ void __launch_bounds__(plan::kMaxStreamedThreads)
    tiled_forward(const __grid_constant__ plan::RowTiles tiles, std::int64_t rows, int width,
                  Results results) {
  const TiledPair<D> pair(tiles, blockIdx.x, rows);
  typename Op::template Statistic<> sums = {};
  pair.for_each(width, [&](int /*i*/, float x, float y) { Op::add(sums, x, y); });
  sums = fold_to_first_thread(sums, shared_memory() + tiles.shared_bytes());
  if (threadIdx.x == 0 && pair.has_row()) results(pair.first_row + threadIdx.y, sums);
}

template <class Op, DType D>
__global__ void __launch_bounds__(plan::kMaxStreamedThreads)
    tiled_backward(const __grid_constant__ plan::RowTiles tiles,
                   const __grid_constant__ TanimotoBackward args, bool reversed) {
  const TiledPair<D> pair(tiles, reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x, args.rows);
  const auto slopes = Op::slopes(args, pair.first_row + (pair.has_row() ? threadIdx.y : 0));
  const int room = tiles.x.shared_bytes + tiles.y.shared_bytes;
  const Tile grad_x = pair.tile(tiles.grad_x, room);
  const Tile grad_y = pair.tile(tiles.grad_y, room + tiles.grad_x.shared_bytes);
  char* grad_x_row = grad_x.at(threadIdx.y, 0);
  char* grad_y_row = grad_y.at(threadIdx.y, 0);
  const bool for_x = args.grad_x.data != nullptr;
  const bool for_y = args.grad_y.data != nullptr;
  pair.for_each(static_cast<int>(args.width), [&](int i, float x, float y) {
    const float both[] = {slopes.by_x(x, y), slopes.by_y(x, y)};
    const auto rounded = Pack<D, 2>::round(both);
    if (for_x) rounded.store_element(grad_x_row + i * kSizeOf<D>, 0);
    if (for_y) rounded.store_element(grad_y_row + (i - 1) * kSizeOf<D>, 1);
  });
  __syncthreads();
  if (for_x) grad_x.store(pair.rows);
  if (for_y) grad_y.store(pair.rows);
}

inline Launch tiled_launch(const plan::TanimotoPlan& plan) {
  const Geometry& geometry = plan.geometry;
  return {.grid = dim3(geometry.row_blocks),
          .block = dim3(geometry.threads, geometry.teams),
          .shared_bytes = plan.tiles->shared_bytes() + geometry.fold_bytes(),
          .overlaps = plan.overlaps_launches};
}

template <class Op>
void launch_tiled(const TanimotoForward& args, const plan::TanimotoPlan& plan,
                  const Context& context) {
  with_dtype(args.x.dtype, [&](auto tag) {
    launch<tiled_forward<Op, decltype(tag)::value, decltype(Op::results(args))>>(
        tiled_launch(plan), context, *plan.tiles, args.rows, plan.piece_width, Op::results(args));
  });
}

template <class Op>
void launch_tiled(const TanimotoBackward& args, const plan::TanimotoPlan& plan,
                  const Context& context) {
  with_dtype(args.x.dtype, [&](auto tag) {
    launch<tiled_backward<Op, decltype(tag)::value>>(tiled_launch(plan), context, *plan.tiles, args,
                                                     plan.reversed);
  });
}

}  // namespace foldnorm::cuda
