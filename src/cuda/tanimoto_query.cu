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

template <DType D, int N>
__global__ void __launch_bounds__(plan::kMaxColumnThreads, 3)
    query_backward(const __grid_constant__ QueryTanimotoBackward args,
                   const __grid_constant__ plan::ColumnGrid grid, float4* partials) {
  if (partials != nullptr) let_next_kernel_start();
  const TanimotoBackward& problem = args.problem;
  const ColumnTanimotoBackward volumes = plan::down_columns(problem);
  // From the end, which L2 still holds.
  const ColumnWalk<N> walk(grid, gridDim.x - 1 - blockIdx.x, problem.rows);
  Walker y = walk.along(volumes.y);
  Walker grad_y = walk.along(volumes.grad_y);
  const auto query = walk.rows() > 0 ? Run<D, N>::load(walk.along(volumes.x).at) : Run<D, N>{};
  Sums<1> sums[N] = {};
  std::int64_t row = walk.first_row();
#pragma unroll 1
  for (int left = walk.rows(); left > 0; left -= kRowsInFlight) {
    Run<D, N> runs[kRowsInFlight];
    Tanimoto::Incoming incoming[kRowsInFlight];
    unrolled<kRowsInFlight>([&](int k) {
      if (k < left) {
        runs[k] = Run<D, N>::load(y.at);
        incoming[k] = Tanimoto::incoming(problem, row);
      }
      y.at += y.step;
      row += blockDim.y;
    });
    unrolled<kRowsInFlight>([&](int k) {
      if (k >= left) return;
      const Tanimoto::Slopes<> slopes = Tanimoto::slopes(problem, incoming[k]);
      float grad[N];
      unrolled<N>([&](int j) {
        sums[j].value[0] += slopes.by_x(query[j], runs[k][j]);
        grad[j] = slopes.by_y(query[j], runs[k][j]);
      });
      if (problem.grad_y.data != nullptr) Run<D, N>::store(grad_y.at, grad);
      grad_y.at += grad_y.step;
    });
  }
  fold_down(sums);
  if (threadIdx.y != 0 || !walk.is_real) return;
  unrolled<N>([&](int j) {
    const auto [column, piece] = walk.result(j);
    if (partials == nullptr) return WriteGradient{args.grad_query}(column, sums[j]);
    partials[column * grid.pieces + piece] = to_slot(sums[j]);
  });
}

}  // namespace

void run(const QueryTanimotoBackward& args, const plan::ColumnPlan& plan, const Context& context,
         std::byte* workspace) {
  Launch shape = column_launch(plan);
  if (plan.depth > 1) shape.shared_bytes = plan.lanes * plan.depth * plan.run * sizeof(float);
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
