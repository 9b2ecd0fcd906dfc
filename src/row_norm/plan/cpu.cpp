// How the row norms are shared out on the CPU.
#include "common/plan/cpu.h"
#include "foldnorm/channel_norm.h"
#include "row_norm/set_gradients.h"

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

// Fewer rows and the sums' own traffic shows; more and float32 sums lose accuracy.
std::int64_t rows_in_slab(std::int64_t all_rows, std::int64_t most) {
  return std::clamp<std::int64_t>(most, 1,
                                  std::clamp<std::int64_t>(all_rows / kEnoughTasks, 32, 512));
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
  plan.slab_rows = rows_in_slab(args.rows, args.rows);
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

template <>
CpuPlan make_cpu_plan(const ConditionedNormForward& /*args*/) {
  return {};
}

// `pieces` are a set's slabs.
template <>
CpuPlan make_cpu_plan(const ConditionedNormBackward& args) {
  const auto [sets, outer, inner] = args.problem.rows;
  CpuPlan plan = {.slab_rows = rows_in_slab(sets * outer * inner, outer * inner)};
  plan.pieces = ceil_div(outer * inner, plan.slab_rows);
  plan.slabs = sets * plan.pieces;
  if (!wants_gradients_of_each_set(args) && !wants_gradients_of_all_sets(args)) return plan;
  with_steps(args, [&]<class Steps>(Steps) {
    plan.gradients_bytes =
        plan.slabs * Steps::kSetSums * set_sums_pitch(args.problem.width) * sizeof(float);
  });
  return plan;
}

}  // namespace foldnorm::plan
