// Both gradients of Tanimoto between one query and many rows, in one pass down the columns.
#include "common/cuda/arithmetic.cuh"
#include "common/cuda/merge_rows.cuh"
#include "common/cuda/segments.cuh"
#include "tanimoto/cuda/columns.cuh"
#include "tanimoto/formulas.h"

namespace foldnorm::cuda {
namespace {

struct WriteGradient {
  Vector to;

  __device__ void operator()(std::int64_t column, const Sums<1>& total) const {
    Gpu::write({address(as_row(to), 0, column), to.dtype}, 0, total[0]);
  }
};

// A thread's four columns: adjacent if they are aligned, and else a block's lanes apart.
template <DType D, int N>
struct FourColumns {
  static constexpr int kRuns = plan::kColumnRun / N;
  static constexpr int kRegisters = kRuns * sizeof(Run<D, N>) / 4;
  Run<D, N> runs[kRuns];

  __device__ __forceinline__ float operator[](int j) const { return runs[j / N][j % N]; }
};

// The block works out the slopes of its piece's rows once, since each takes two divisions.
__device__ __forceinline__ void share_slopes(const TanimotoBackward& problem,
                                             const plan::ColumnGrid& grid, unsigned piece) {
  const std::int64_t first = piece * grid.piece_length;
  const auto rows = static_cast<int>(min(problem.rows - first, grid.piece_length));
#pragma unroll 2
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < rows; i += blockDim.x * blockDim.y)
    slots_at(0)[i] = to_slot(Tanimoto::slopes(problem, first + i));
  __syncthreads();
}

template <DType D, int N>
__global__ void __launch_bounds__(plan::kMaxColumnThreads, 3)
    query_backward(const __grid_constant__ QueryTanimotoBackward args,
                   const __grid_constant__ plan::ColumnGrid grid, float4* partials) {
  using Columns = FourColumns<D, N>;
  constexpr int kRowsInFlight = std::min(8, 24 / Columns::kRegisters);
  const TanimotoBackward& problem = args.problem;
  const ColumnTanimotoBackward volumes = plan::down_columns(problem);
  // From the end, which L2 still holds.
  const ColumnWalk<N> walk(grid, gridDim.x - 1 - blockIdx.x, problem.rows);
  // The walk counts one single column for each thread, and the block's other three come after
  // those.
  const std::int64_t walked = walk.result(0).first;
  const std::int64_t skipped = (Columns::kRuns - 1) * (walked - threadIdx.x);
  const auto left_in_row =
      static_cast<int>(min(problem.width - walked - skipped, std::int64_t{1} << 20));
  const auto columns_to = [](int j) { return static_cast<int>(N == 1 ? j * blockDim.x : j); };
  // Calls body(index of a run that exists, its bytes from the first).
  const auto for_each_run = [&](auto body) {
    unrolled<Columns::kRuns>([&](int i) {
      if (N > 1 || columns_to(i) < left_in_row) body(i, columns_to(i) * kSizeOf<D>);
    });
  };
  const auto along = [&](const auto& volume) {
    Walker walker = walk.along(volume);
    walker.at += skipped * kSizeOf<D>;
    return walker;
  };
  const auto load = [&](const char* at) {
    Columns columns = {};
    for_each_run([&](int i, int apart) { columns.runs[i] = Run<D, N>::load(at + apart); });
    return columns;
  };
  Walker y = along(volumes.y);
  Walker grad_y = along(volumes.grad_y);
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  const Columns query = walk.rows() > 0 ? load(along(volumes.x).at) : Columns{};
  Sums<1> sums[plan::kColumnRun] = {};
  share_slopes(problem, grid, walk.piece);
  const float4* shared_slopes = slots_at(0) + threadIdx.y;
#pragma unroll 1
  for (int left = walk.rows(); left > 0; left -= kRowsInFlight) {
    Columns rows[kRowsInFlight];
    unrolled<kRowsInFlight>([&](int k) {
      if (k < left) rows[k] = load(y.at);
      y.at += y.step;
    });
    unrolled<kRowsInFlight>([&](int k) {
      if (k >= left) return;
      const auto slopes = from_slot<Tanimoto::Slopes<>>(*shared_slopes);
      shared_slopes += blockDim.y;
      float grad[plan::kColumnRun];
      unrolled<plan::kColumnRun>([&](int j) {
        sums[j].value[0] += slopes.by_x(query[j], rows[k][j]);
        grad[j] = slopes.by_y(query[j], rows[k][j]);
      });
      if (problem.grad_y.data != nullptr)
        for_each_run([&](int i, int apart) { Run<D, N>::store(grad_y.at + apart, grad + i); });
      grad_y.at += grad_y.step;
    });
  }
  __syncthreads();
  fold_down(sums);
  if (threadIdx.y != 0 || !walk.is_real) return;
  unrolled<plan::kColumnRun>([&](int j) {
    if (columns_to(j) >= left_in_row) return;
    const std::int64_t column = walked + skipped + columns_to(j);
    if (partials == nullptr) return WriteGradient{args.grad_query}(column, sums[j]);
    partials[column * grid.pieces + walk.piece] = to_slot(sums[j]);
  });
}

}  // namespace

template <>
void run(const QueryTanimotoBackward& args, const plan::ColumnPlan& plan, const Context& context,
         std::byte* workspace) {
  Launch shape = column_launch(plan);
  // The slopes, and then the threads' sums.
  shape.shared_bytes =
      std::max<int>(plan.grid.piece_length, plan.lanes * plan.depth) * sizeof(float4);
  auto* partials = plan.grid.pieces > 1 ? reinterpret_cast<float4*>(workspace) : nullptr;
  with_dtype(args.problem.y.dtype, [&](auto tag) {
    with_index<2>(plan.run > 1 ? 1 : 0, [&](auto whole) {
      constexpr int N = decltype(whole)::value == 1 ? plan::kColumnRun : 1;
      launch<query_backward<decltype(tag)::value, N>>(shape, context, args, plan.grid, partials);
    });
  });
  if (partials != nullptr) {
    launch_merge_rows<Sums<1>>(partials, args.problem.width, plan.grid.pieces,
                               WriteGradient{args.grad_query}, plan.overlaps_launches, context);
  }
}

}  // namespace foldnorm::cuda
