// How the losses are shared out on the CPU.
#include "common/plan/cpu.h"
#include "common/plan/geometry.h"
#include "foldnorm/overlap_loss.h"

namespace foldnorm::plan {
namespace {

std::int64_t sample_pieces(const OverlapLoss& problem) {
  return cpu_pieces(problem.samples, problem.positions, problem.classes);
}

}  // namespace

template <>
CpuPlan make_cpu_plan(const OverlapLossForward& args) {
  const OverlapLoss& problem = args.problem;
  const std::int64_t pieces = sample_pieces(problem);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(problem.samples * problem.classes * pieces *
                                                     kStatisticBytes)};
}

template <>
CpuPlan make_cpu_plan(const OverlapLossBackward& args) {
  return {.pieces = sample_pieces(args.problem)};
}

}  // namespace foldnorm::plan
