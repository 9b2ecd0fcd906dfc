// How work is shared out on the CPU. It depends on the shape alone, never on the number of
// threads, so results do not either.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "common/portable.h"

namespace foldnorm::plan {

// Elements that are worth waking a thread for.
inline constexpr std::int64_t kCpuGrain = 1 << 15;
inline constexpr std::int64_t kEnoughTasks = 64;  // for a large machine's threads
// Columns that fold in one go: they stay in L1 for a variance's second pass, and a float32
// accumulator takes that many without losing accuracy.
inline constexpr std::int64_t kCpuTile = 2048;

// Columns that are summed side by side. Their sums and two rows stay in L1.
inline constexpr std::int64_t kCpuStrip = 512;

// Channels or positions of an image whose terms stay in L1 together.
inline constexpr std::int64_t kCpuLayer = 256;

struct CpuPlan {
  // Of a row, a column or a sample, if those are too few to share out whole. A row's have kCpuGrain
  // elements.
  std::int64_t pieces = 1;
  std::int64_t slabs = 0;  // runs of rows, each with its own sums of the parameter gradients
  std::int64_t slab_rows = 0;
  std::int64_t layer = 0;  // a task's channels in the image norms, and positions in channel norms
  bool is_split = false;   // image norms: statistics are merged between the fold and the map
  bool gradients_with_rows = false;  // summed while the input gradient has the row in cache
  std::size_t partials_bytes = 0;
  std::size_t gradients_bytes = 0;

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes + gradients_bytes; }
};

// Each operator has a specialization in its family's plan/cpu.cpp.
template <class Args>
CpuPlan make_cpu_plan(const Args& args);

// Whole rows, or pieces with room for their statistics if the rows are few and wide.
CpuPlan share_rows(std::int64_t rows, std::int64_t width);

// For `tasks` runs of `length` items with `depth` elements each.
std::int64_t cpu_pieces(std::int64_t tasks, std::int64_t length, std::int64_t depth);

std::string describe(const CpuPlan& plan);

}  // namespace foldnorm::plan
