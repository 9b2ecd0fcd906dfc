#include "common/plan/segments.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace foldnorm::plan {
namespace {

constexpr unsigned kLoadsInFlight = 4;        // of one merging thread
constexpr unsigned kSlowPartialsApart = 128;  // up to so many of a row get a thread each

}  // namespace

Divisor::Divisor(std::int64_t divisor) : shift(std::bit_width<std::uint64_t>(divisor - 1)) {
  magic = static_cast<unsigned>((((std::int64_t{1} << shift) - divisor) << 32) / divisor + 1);
}

Segments Segments::of(int count, int length, int run, int block_threads) {
  const unsigned lanes = std::min({std::bit_floor<unsigned>(std::max(block_threads / count, 1)),
                                   std::bit_ceil<unsigned>(length), unsigned{kWarp}});
  return {count, length, static_cast<int>(lanes), run % 2 == 0 ? Divisor(run) : Divisor()};
}

int Segments::bytes() const {
  const std::uint64_t entries = std::uint64_t{1} * count * length;
  return static_cast<int>(entries + (((entries * gaps.magic >> 32) + entries) >> gaps.shift)) *
         kStatisticBytes;
}

MergeJob merge_job(std::int64_t outer, int rows_in_outer, std::int64_t depth, int width,
                   bool is_slow) {
  require(depth * width <= std::numeric_limits<std::int32_t>::max(), "too many partial sums");
  return {outer * rows_in_outer,
          static_cast<unsigned>(rows_in_outer),
          static_cast<unsigned>(depth),
          static_cast<unsigned>(width),
          Divisor(width),
          is_slow};
}

MergePlan::MergePlan(const MergeJob& first, const MergeJob& second) : jobs{first, second} {
  const auto wanted = [](const MergeJob& job) {
    const unsigned partials = job.depth * job.width;
    return std::bit_ceil(std::max(ceil_div(partials, kLoadsInFlight),
                                  job.is_slow ? std::min(partials, kSlowPartialsApart) : 0));
  };
  threads = static_cast<int>(std::clamp(std::max(wanted(first), wanted(second)), 128U, 1024U));
  for (MergeJob& job : jobs) {
    const int sharing = std::min(static_cast<int>(wanted(job)), threads);
    job.table = Segments::of(threads / sharing, sharing, sharing, threads);
    const std::int64_t blocks = ceil_div(job.rows, job.table.count);
    require(blocks <= std::numeric_limits<std::int32_t>::max() / 2, "too many blocks for one grid");
    job.blocks = static_cast<unsigned>(blocks);
  }
}

}  // namespace foldnorm::plan
