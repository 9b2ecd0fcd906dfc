// How the row norms are shared out on the CPU.
#include "common/plan/cpu.h"
#include "foldnorm/channel_norm.h"
#include "row_norm/formulas.h"

namespace foldnorm::plan {
namespace {

// `pieces` are a sample's strips of positions, and slabs are runs of those.
CpuPlan share_positions(const ChannelNorm& problem) {
  // A strip should stay in L2, and fill whole cache lines.
  const std::int64_t layer =
      std::clamp<std::int64_t>(2 * kCpuGrain / problem.channels / 64 * 64, 64, kCpuLayer);
  CpuPlan plan = {.pieces = ceil_div(problem.positions, layer), .layer = layer};
  plan.slab_rows = ceil_div(problem.samples * plan.pieces, kEnoughTasks);
  plan.slabs = ceil_div(problem.samples * plan.pieces, plan.slab_rows);
  return plan;
}

}  // namespace

template <>
CpuPlan make_cpu_plan(const RowNormForward& args) {
  return share_rows(args.rows, args.width);
}

template <>
CpuPlan make_cpu_plan(const RowNormBackward& args) {
  CpuPlan plan = wants_input_gradient(args) ? share_rows(args.rows, args.width) : CpuPlan{};
  if (parameter_gradients(args) == 0) return plan;
  // Fewer rows and the sums' own traffic shows; more and float32 sums lose accuracy.
  plan.slab_rows = std::clamp<std::int64_t>(args.rows / kEnoughTasks, 32, 512);
  plan.slab_rows = std::clamp<std::int64_t>(args.rows, 1, plan.slab_rows);
  plan.slabs = ceil_div(args.rows, plan.slab_rows);
  plan.gradients_with_rows = wants_input_gradient(args) && plan.slabs >= 8;
  plan.gradients_bytes = parameter_gradients(args) * plan.slabs * args.width * sizeof(float);
  return plan;
}

template <>
CpuPlan make_cpu_plan(const ChannelNormForward& args) {
  return share_positions(args.problem);
}

template <>
CpuPlan make_cpu_plan(const ChannelNormBackward& args) {
  CpuPlan plan = share_positions(args.problem);
  if (args.grad_weight.data != nullptr || args.grad_bias.data != nullptr)
    plan.partials_bytes = plan.slabs * args.problem.channels * 2 * sizeof(double);
  return plan;
}

}  // namespace foldnorm::plan
