// How a block folds a table of statistics, and how a kernel of its own folds the blocks' partial
// ones. Shared by the plans and the kernels.
#pragma once

#include <cstdint>

#include "common/plan/geometry.h"

namespace foldnorm::plan {

// Divides a number below 2^31 in three instructions (Granlund and Montgomery). By default, to 0.
struct Divisor {
  unsigned magic = 0;
  unsigned shift = 31;

  Divisor() = default;
  explicit Divisor(std::int64_t divisor);
};

// A table in shared memory: `count` segments of `length` entries, each folded by `lanes` lanes.
struct Segments {
  int count = 0;
  int length = 0;
  int lanes = 1;
  Divisor gaps;  // the entries between two unused ones, which spread writers over the banks

  // `run` is how many entries lie between those of neighbouring writers.
  static Segments of(int count, int length, int run, int block_threads);
  [[nodiscard]] int bytes() const;
};

// Partial statistics are [outer][depth][row of that outer][width], and each row is merged.
struct MergeJob {
  std::int64_t rows = 0;
  unsigned rows_in_outer = 1;
  unsigned depth = 1;
  unsigned width = 1;
  Divisor by_width;
  bool is_slow = false;  // each partial needs more loads before it can be merged
  unsigned blocks = 0;
  Segments table;  // a segment for each of a block's rows, and an entry for each thread
};

// Two jobs on the same partials share a launch. Either may have no rows.
struct MergePlan {
  MergeJob jobs[2];
  int threads = 0;

  MergePlan() = default;
  MergePlan(const MergeJob& first, const MergeJob& second);
  [[nodiscard]] unsigned blocks() const { return jobs[0].blocks + jobs[1].blocks; }
};

MergeJob merge_job(std::int64_t outer, int rows_in_outer, std::int64_t depth, int width,
                   bool is_slow = false);

}  // namespace foldnorm::plan
