#include "common/plan/cpu.h"

#include "common/plan/geometry.h"

namespace foldnorm::plan {

CpuPlan share_rows(std::int64_t rows, std::int64_t width) {
  if (rows >= kEnoughTasks || width < 2 * kCpuGrain) return {};
  const std::int64_t pieces = ceil_div(width, kCpuGrain);
  return {.pieces = pieces,
          .partials_bytes = static_cast<std::size_t>(rows * pieces * kStatisticBytes)};
}

// A piece's sums cost about as much as a few of its items.
std::int64_t cpu_pieces(std::int64_t tasks, std::int64_t length, std::int64_t depth) {
  const std::int64_t most = std::min(length * depth / kCpuGrain, length / 64);
  return std::max<std::int64_t>(std::min(ceil_div(kEnoughTasks, tasks), most), 1);
}

std::string describe(const CpuPlan& plan) {
  return "cpu pieces=" + std::to_string(plan.pieces) + " slabs=" + std::to_string(plan.slabs);
}

}  // namespace foldnorm::plan
