// Both gradients of Tanimoto between one query and many rows, in one pass down the columns.
#include "cuda/arithmetic.cuh"
#include "cuda/columns.cuh"
#include "cuda/merge_rows.cuh"
#include "ops/tanimoto.h"

namespace foldnorm::cuda {
namespace {

constexpr int kRowsInFlight = 4;

struct WriteGradient {
  Vector to;

  __device__ void operator()(std::int64_t column, const Sums<1>& total) const {
    Gpu::write({address(as_row(to), 0, column), to.dtype}, 0, total[0]);
  }
};

// A thread's four columns: adjacent if they are aligned, and else a quarter of a row apart.
template <DType D, int N>
struct FourColumns {
  static constexpr int kRuns = plan::kColumnRun / N;
  Run<D, N> runs[kRuns];

  __device__ __forceinline__ float operator[](int j) const { return runs[j / N][j % N]; }
};

template <DType D, int N>
__global__ void __launch_bounds__(plan::kMaxColumnThreads, N == 1 ? 2 : 3)
    query_backward(const __grid_constant__ QueryTanimotoBackward args,
                   const __grid_constant__ plan::ColumnGrid grid, float4* partials) {
  using Columns = FourColumns<D, N>;
  if (partials != nullptr) let_next_kernel_start();
  const TanimotoBackward& problem = args.problem;
  const ColumnTanimotoBackward volumes = plan::down_columns(problem);
  // From the end, which L2 still holds.
  const ColumnWalk<N> walk(grid, gridDim.x - 1 - blockIdx.x, problem.rows);
  const auto column = [&](int j) { return walk.result(j % N).first + j / N * grid.runs; };
  // Calls body(index of a run that exists, its bytes from the first).
  const auto for_each_run = [&](auto body) {
    unrolled<Columns::kRuns>([&](int i) {
      if (i == 0 || column(i) < problem.width) body(i, i * grid.runs * kSizeOf<D>);
    });
  };
  const auto load = [&](const char* at) {
    Columns columns = {};
    for_each_run([&](int i, std::int64_t apart) { columns.runs[i] = Run<D, N>::load(at + apart); });
    return columns;
  };
  Walker y = walk.along(volumes.y);
  Walker grad_y = walk.along(volumes.grad_y);
  const Columns query = walk.rows() > 0 ? load(walk.along(volumes.x).at) : Columns{};
  Sums<1> sums[plan::kColumnRun] = {};
  std::int64_t row = walk.first_row();
#pragma unroll 1
  for (int left = walk.rows(); left > 0; left -= kRowsInFlight) {
    Columns rows[kRowsInFlight];
    Tanimoto::Incoming incoming[kRowsInFlight];
    unrolled<kRowsInFlight>([&](int k) {
      if (k < left) {
        rows[k] = load(y.at);
        incoming[k] = Tanimoto::incoming(problem, row);
      }
      y.at += y.step;
      row += blockDim.y;
    });
    unrolled<kRowsInFlight>([&](int k) {
      if (k >= left) return;
      const Tanimoto::Slopes<> slopes = Tanimoto::slopes(problem, incoming[k]);
      float grad[plan::kColumnRun];
      unrolled<plan::kColumnRun>([&](int j) {
        sums[j].value[0] += slopes.by_x(query[j], rows[k][j]);
        grad[j] = slopes.by_y(query[j], rows[k][j]);
      });
      if (problem.grad_y.data != nullptr)
        for_each_run(
            [&](int i, std::int64_t apart) { Run<D, N>::store(grad_y.at + apart, grad + i); });
      grad_y.at += grad_y.step;
    });
  }
  fold_down(sums);
  if (threadIdx.y != 0 || !walk.is_real) return;
  unrolled<plan::kColumnRun>([&](int j) {
    if (column(j) >= problem.width) return;
    if (partials == nullptr) return WriteGradient{args.grad_query}(column(j), sums[j]);
    partials[column(j) * grid.pieces + walk.piece] = to_slot(sums[j]);
  });
}

}  // namespace

void run(const QueryTanimotoBackward& args, const plan::ColumnPlan& plan, const Context& context,
         std::byte* workspace) {
  Launch shape = column_launch(plan);
  if (plan.depth > 1)
    shape.shared_bytes = plan.lanes * plan.depth * plan::kColumnRun * sizeof(float);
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
