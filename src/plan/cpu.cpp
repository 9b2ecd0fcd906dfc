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

// For `tasks` runs of `length` items with `depth` elements each. A piece's sums cost about as much
// as a few of its items.
std::int64_t pieces_of(std::int64_t tasks, std::int64_t length, std::int64_t depth) {
  const std::int64_t most = std::min(length * depth / kCpuGrain, length / 64);
  return std::max<std::int64_t>(std::min(ceil_div(kEnoughTasks, tasks), most), 1);
}

template <class Args>
std::int64_t column_pieces(const Args& args) {
  return pieces_of(args.batches * ceil_div(args.width, kCpuStrip), args.length,
                   std::min(args.width, kCpuStrip));
}

std::int64_t sample_pieces(const OverlapLoss& problem) {
  return pieces_of(problem.samples, problem.positions, problem.classes);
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

CpuPlan make_cpu_plan(const ColumnTanimotoForward& args) {
  const std::int64_t pieces = column_pieces(args);
  if (pieces == 1) return {};
  return {.pieces = pieces,
          .partials_bytes =
              static_cast<std::size_t>(args.batches * args.width * pieces * kStatisticBytes)};
}

CpuPlan make_cpu_plan(const ColumnTanimotoBackward& args) {
  return {.pieces = column_pieces(args)};
}
CpuPlan make_cpu_plan(const PairwiseTanimoto& /*args*/) { return {}; }

CpuPlan make_cpu_plan(const OverlapLossForward& args) {
  const OverlapLoss& problem = args.problem;
  const std::int64_t pieces = sample_pieces(problem);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(problem.samples * problem.classes * pieces *
                                                     kStatisticBytes)};
}

CpuPlan make_cpu_plan(const OverlapLossBackward& args) {
  return {.pieces = sample_pieces(args.problem)};
}

std::string describe(const CpuPlan& plan) {
  return "cpu pieces=" + std::to_string(plan.pieces) + " slabs=" + std::to_string(plan.slabs);
}

}  // namespace foldnorm::plan
