// How the image norms are shared out on the CPU.
#include "common/plan/cpu.h"
#include "common/plan/geometry.h"
#include "image_norm/terms.h"

namespace foldnorm::plan {
namespace {

// A slab is one sample, unless the partial sums are only for the parameters.
CpuPlan share_images(const ImageNorm& problem) {
  const std::int64_t group = problem.channels / problem.groups;
  // Planes go in layers that stay in L2. Rows of channels are read as far as they can be.
  const std::int64_t wanted =
      is_planar(problem) ? std::min(kCpuGrain / problem.positions, kCpuLayer) : kCpuLayer;
  CpuPlan plan = {
      .slabs = problem.samples,
      .slab_rows = 1,
      .layer = std::clamp<std::int64_t>(wanted / group * group, group, problem.channels)};
  const std::int64_t tasks = problem.samples * ceil_div<std::int64_t>(problem.channels, plan.layer);
  const bool is_too_coarse =
      tasks < kEnoughTasks / 2 && plan.layer * problem.positions > 2 * kCpuGrain;
  plan.is_split = joins_samples(problem) || is_too_coarse;
  if (!plan.is_split) return plan;
  plan.layer = std::min(plan.layer, kCpuLayer);
  const std::int64_t length =
      ceil_div(problem.positions, cpu_pieces(tasks, problem.positions, plan.layer));
  plan.pieces = ceil_div(problem.positions, length);
  return plan;
}

// Both directions have four doubles for each channel of a part.
std::size_t image_partials_bytes(const CpuPlan& plan, int channels) {
  return plan.slabs * plan.pieces * channels * 4 * sizeof(double);
}

}  // namespace

template <>
CpuPlan make_cpu_plan(const ImageNormForward& args) {
  CpuPlan plan = share_images(args.problem);
  if (plan.is_split && has_statistics(args.problem) && !is_frozen(args.problem))
    plan.partials_bytes = image_partials_bytes(plan, args.problem.channels);
  return plan;
}

template <>
CpuPlan make_cpu_plan(const ImageNormBackward& args) {
  const ImageNorm& problem = args.problem;
  CpuPlan plan = share_images(problem);
  // The sides' gradients need the sums of each instance and each group.
  plan.is_split = plan.is_split || has_sides(problem);
  if (!plan.is_split) {
    // A channel's partial sums cost about as much as 50 of its positions.
    plan.slab_rows = std::max(ceil_div(problem.samples, kEnoughTasks),
                              std::min(ceil_div(problem.samples, 4), 256 / problem.positions));
    plan.slabs = ceil_div(problem.samples, plan.slab_rows);
    if (!wants_parameter_gradients(args)) return plan;
  }
  plan.partials_bytes = image_partials_bytes(plan, problem.channels);
  // The merged sums of each channel, and then of each group.
  plan.gradients_bytes =
      (problem.channels + (plan.is_split ? problem.samples * problem.groups : 0)) * kStatisticBytes;
  return plan;
}

}  // namespace foldnorm::plan
