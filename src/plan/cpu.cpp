#include "plan/cpu.h"

#include "plan/geometry.h"

namespace foldnorm::plan {
namespace {

constexpr std::int64_t kEnoughTasks = 64;  // for a large machine's threads

CpuPlan share_out(std::int64_t rows, std::int64_t width) {
  if (rows >= kEnoughTasks || width < 2 * kCpuGrain) return {};
  const std::int64_t pieces = ceil_div(width, kCpuGrain);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(rows * pieces * kStatisticBytes)};
}

}  // namespace

CpuPlan make_cpu_plan(const RowNormForward& args) { return share_out(args.rows, args.width); }
CpuPlan make_cpu_plan(const TanimotoForward& args) { return share_out(args.rows, args.width); }

CpuPlan make_cpu_plan(const TanimotoBackward& args) {
  return {.pieces = share_out(args.rows, args.width).pieces};
}

CpuPlan make_cpu_plan(const RowNormBackward& args) {
  CpuPlan plan = wants_input_gradient(args) ? share_out(args.rows, args.width) : CpuPlan{};
  if (parameter_gradients(args) == 0) return plan;
  // Fewer rows and the sums' own traffic shows; more and float32 sums lose accuracy.
  plan.slab_rows = std::clamp<std::int64_t>(args.rows / kEnoughTasks, 32, 512);
  plan.slab_rows = std::clamp<std::int64_t>(args.rows, 1, plan.slab_rows);
  plan.slabs = ceil_div(args.rows, plan.slab_rows);
  plan.gradients_with_rows = wants_input_gradient(args) && plan.slabs >= 8;
  plan.gradients_bytes = parameter_gradients(args) * plan.slabs * args.width * sizeof(float);
  return plan;
}

std::string describe(const CpuPlan& plan) {
  return "cpu pieces=" + std::to_string(plan.pieces) + " slabs=" + std::to_string(plan.slabs);
}

}  // namespace foldnorm::plan
