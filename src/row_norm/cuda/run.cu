// Follows a row norm's plan: its passes in order, and the small kernels between them.
#include "common/cuda/merge_rows.cuh"
#include "common/cuda/pack.cuh"
#include "row_norm/cuda/kernels.h"
#include "row_norm/formulas.h"

namespace foldnorm::cuda {
namespace {

struct StoreTotal {
  float4* totals;

  template <class Statistic>
  __device__ void operator()(std::int64_t row, const Statistic& total) const {
    totals[row] = to_slot(total);
  }
};

// Adds up the row blocks' gradients of one parameter for each blockIdx.y, in a fixed order.
__global__ void __launch_bounds__(1024)
    sum_row_blocks(const float* partials, int row_blocks, std::int64_t width, Vector first,
                   Vector second) {
  const std::int64_t pitch = plan::partial_pitch(width);
  const std::int64_t column = (std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 4;
  const float* own = partials + blockIdx.y * row_blocks * pitch + column;
  await_previous_kernel();

  Sums<4> total = {};
  if (column < width) {
#pragma unroll 8
    for (int block = threadIdx.y; block < row_blocks; block += blockDim.y) {
      total =
          merge(total, from_slot<Sums<4>>(*reinterpret_cast<const float4*>(own + block * pitch)));
    }
  }
  const auto fold_depth_in_warp = [&] {
    for (unsigned distance = blockDim.x; distance < kWarp; distance *= 2) {
#pragma unroll
      for (float& value : total.value) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  };
  fold_depth_in_warp();
  auto* by_warp = reinterpret_cast<float4*>(shared_memory());
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread % kWarp < blockDim.x)
    by_warp[thread / kWarp * blockDim.x + threadIdx.x] = to_slot(total);
  __syncthreads();
  if (thread >= kWarp) return;
  total = {};
  const unsigned slots = blockDim.x * blockDim.y / kWarp * blockDim.x;
  for (unsigned slot = thread; slot < slots; slot += kWarp)
    total = merge(total, from_slot<Sums<4>>(by_warp[slot]));
  fold_depth_in_warp();
  if (threadIdx.y == 0 && column < width) {
    const Vector to = {blockIdx.y == 0 ? first.data : second.data,
                       blockIdx.y == 0 ? first.dtype : second.dtype};
    store_four(to, column, total.value, width - column);
  }
}

// Folds split rows into their totals, and returns the step that maps them. The fold runs in the
// opposite direction, so that the map starts on what L2 still holds.
template <class Statistic, class Args>
PipelinedStep fold_split_rows(const Args& args, const plan::RowNormPlan& plan,
                              const Context& context, std::byte* workspace) {
  PipelinedStep step = {.pass = plan.pass, .phase = Phase::fold, .statistics = workspace};
  step.pass.reversed = !step.pass.reversed;
  launch_pipelined(args, step, context);
  auto* totals = reinterpret_cast<float4*>(workspace + plan.partials_bytes);
  const Geometry& geometry = step.pass.geometry;
  launch_merge_rows<Statistic>(workspace, args.rows, geometry.pieces * geometry.team_warps(),
                               StoreTotal{totals}, plan.overlaps_launches, context,
                               /*is_last=*/false);
  return {plan.map_of_sum.value_or(plan.pass), Phase::map, totals};
}

RowNormBackward without_input_gradient(RowNormBackward args) {
  args.grad_input = args.grad_residual = {};
  args.grad_sum = {};
  return args;
}

// Runs a step that also gives the parameter gradients, if any are wanted.
void run_with_gradients(const RowNormBackward& args, PipelinedStep step,
                        const plan::RowNormPlan& plan, const Context& context,
                        std::byte* workspace) {
  if (plan.gradients_bytes > 0) {
    step.partial_gradients =
        reinterpret_cast<float*>(workspace + plan.partials_bytes + plan.totals_bytes);
  }
  if (step.pass.skeleton == plan::Skeleton::registers) {
    launch_register(args, step.pass, plan.column_blocks, step.partial_gradients, context);
  } else {
    launch_pipelined(args, step, context);
  }
  if (plan.gradients_bytes == 0) return;
  const int threads = plan.sum_lanes * plan.sum_depth;
  launch<sum_row_blocks>(
      {.grid = dim3(ceil_div(args.width, 4 * plan.sum_lanes), parameter_gradients(args)),
       .block = dim3(plan.sum_lanes, plan.sum_depth),
       .shared_bytes = threads / kWarp * plan.sum_lanes * kPackBytes,
       .overlaps = step.pass.overlaps},
      context, static_cast<const float*>(step.partial_gradients), plan.gradient_sets, args.width,
      args.grad_weight.data != nullptr ? args.grad_weight : args.grad_bias, args.grad_bias);
}

}  // namespace

template <>
void run(const RowNormForward& args, const plan::RowNormPlan& plan, const Context& context,
         std::byte* workspace) {
  const plan::RowPass& pass = plan.pass;
  if (pass.skeleton == plan::Skeleton::registers) return launch_register(args, pass, context);
  if (pass.skeleton == plan::Skeleton::full) return launch_full(args, pass, context);
  if (pass.skeleton == plan::Skeleton::widening) return launch_widening(args, pass, context);
  if (pass.skeleton == plan::Skeleton::unaligned) return launch_unaligned(args, pass, context);
  if (pass.skeleton == plan::Skeleton::cooperative) {
    clear(workspace, plan.partials_bytes, context);
    return launch_cooperative(args, pass, context, workspace);
  }
  if (!pass.geometry.split()) return launch_pipelined(args, {.pass = pass}, context);

  RowNormForward folding = args;
  folding.weight = folding.bias = {};
  with_norm(args.norm, [&](auto math) {
    using Statistic = typename decltype(math)::Statistic;
    launch_pipelined(plan::after_fold(args),
                     fold_split_rows<Statistic>(folding, plan, context, workspace), context);
  });
}

template <>
void run(const RowNormBackward& args, const plan::RowNormPlan& plan, const Context& context,
         std::byte* workspace) {
  if (!wants_input_gradient(args) || args.rows == 0) {
    RowNormBackward summing = without_input_gradient(args);
    if (!is_fused(args.epilogue)) summing.weight = {};
    return run_with_gradients(summing, {plan.pass, Phase::map}, plan, context, workspace);
  }
  PipelinedStep step = {.pass = plan.pass};
  if (plan.pass.geometry.reduces_in_grid) {
    clear(workspace, plan.partials_bytes, context);
    step = {.pass = plan.pass, .phase = Phase::grid, .statistics = workspace};
  } else if (plan.pass.geometry.split()) {
    RowNormBackward folding = without_input_gradient(args);
    folding.grad_weight = folding.grad_bias = {};
    with_norm(args.norm, [&](auto math) {
      step = fold_split_rows<typename decltype(math)::template GradientSums<>>(folding, plan,
                                                                               context, workspace);
    });
  }
  run_with_gradients(args, step, plan, context, workspace);
}

}  // namespace foldnorm::cuda
