// The column skeleton: a thread takes a run of adjacent columns and walks down them, so that a warp
// reads along rows. threadIdx.x counts runs, and threadIdx.y the threads that share one.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/run.cuh"
#include "common/cuda/unrolled.cuh"
#include "common/statistics.h"
#include "tanimoto/plan/columns.h"

namespace foldnorm::cuda {

// One operand along a thread's walk.
template <class Byte>
struct Walker {
  Byte* at;
  std::int64_t step;
};

template <int N>
class ColumnWalk {
 public:
  __device__ __forceinline__ ColumnWalk(const plan::ColumnGrid& grid, unsigned block,
                                        std::int64_t length)
      : grid_(grid) {
    // Neighbouring blocks read neighbouring memory: across a row first, if one is that wide.
    const unsigned across = gridDim.x / grid.pieces;
    const bool across_first = grid.runs_in_batch > blockDim.x;
    piece = across_first ? block / across : block % grid.pieces;
    const unsigned run_block = across_first ? block - piece * across : block / grid.pieces;
    const std::int64_t run = std::int64_t{run_block} * blockDim.x + threadIdx.x;
    is_real = run < grid.runs;
    batch_ = run / grid.runs_in_batch;
    column_ = (run - batch_ * grid.runs_in_batch) * N;
    row_ = piece * grid.piece_length + threadIdx.y;
    const std::int64_t end = min(length, (piece + 1) * grid.piece_length);
    rows_ = is_real && row_ < end ? ceil_div(static_cast<unsigned>(end - row_), blockDim.y) : 0;
  }

  template <class AnyVolume>
  __device__ __forceinline__ auto along(const AnyVolume& volume) const {
    using Byte = std::conditional_t<std::is_same_v<AnyVolume, Volume>, char, const char>;
    const auto& [batch, row, column] = volume.strides;
    const int size = size_of(volume.dtype);
    return Walker<Byte>{
        static_cast<Byte*>(volume.data) + (batch_ * batch + row_ * row + column_ * column) * size,
        row * blockDim.y * size};
  }

  // Calls use(a's run, b's run) for each of this thread's rows, with up to K of each in flight.
  // loaded(a's runs, b's runs) runs once, while the first are.
  template <class A, class B, int K, class Loaded, class Use>
  __device__ __forceinline__ void visit(const ConstVolume& first, const ConstVolume& second,
                                        Loaded loaded, Use use) const {
    Walker a = along(first);
    Walker b = along(second);
#pragma unroll 1
    for (int left = rows_; left > 0; left -= K) {
      A from_a[K];
      B from_b[K];
      unrolled<K>([&](int k) {
        if (k < left) {
          from_a[k] = A::load(a.at);
          from_b[k] = B::load(b.at);
        }
        a.at += a.step;
        b.at += b.step;
      });
      if (left == rows_) loaded(from_a, from_b);
      unrolled<K>([&](int k) {
        if (k < left) use(from_a[k], from_b[k]);
      });
    }
  }

  // The index of column j's result, and of its partial sums among that result's.
  [[nodiscard]] __device__ __forceinline__ std::pair<std::int64_t, int> result(int j) const {
    if (grid_.together == 1) return {batch_ * grid_.runs_in_batch * N + column_ + j, piece};
    const int column = static_cast<int>(column_) + j;
    const int copy =
        (column >= grid_.width) + (column >= 2 * grid_.width) + (column >= 3 * grid_.width);
    return {(batch_ - copy) * grid_.width + column, piece * grid_.together + copy};
  }

  [[nodiscard]] __device__ __forceinline__ int rows() const { return rows_; }

  unsigned piece;
  bool is_real;

 private:
  const plan::ColumnGrid& grid_;
  std::int64_t batch_;
  std::int64_t column_;
  std::int64_t row_;
  int rows_;
};

// Folds the threads that share a run into the first. Shared memory has a float for each sum of
// each thread.
template <int kSums, int N>
__device__ __forceinline__ void fold_down(Sums<kSums> (&sums)[N]) {
  const unsigned threads = blockDim.x * blockDim.y;
  float* own = reinterpret_cast<float*>(shared_memory()) + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned left = blockDim.y; left > 1;) {
    const unsigned half = (left + 1) / 2;
    if (threadIdx.y >= half && threadIdx.y < left)
      unrolled<N * kSums>([&](int i) { own[i * threads] = sums[i / kSums].value[i % kSums]; });
    __syncthreads();
    if (threadIdx.y + half < left) {
      unrolled<N * kSums>(
          [&](int i) { sums[i / kSums].value[i % kSums] += own[i * threads + half * blockDim.x]; });
    }
    left = half;
  }
}

inline Launch column_launch(const plan::ColumnPlan& plan) {
  return {.grid = dim3(plan.blocks()),
          .block = dim3(plan.lanes, plan.depth),
          .overlaps = plan.overlaps_launches};
}

}  // namespace foldnorm::cuda
