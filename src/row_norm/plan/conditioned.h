// From conditioned rows and a card to their launches. Forward, a team takes one row, or in turns
// several that rotate alike. Backward, a block keeps to one set, and its teams take that set's rows
// in turns.
#pragma once

#include "common/plan/segments.h"
#include "row_norm/set_gradients.h"

namespace foldnorm::plan {

struct RowForced;

// The packs that a thread holds. Backward, it keeps up to five values for each element.
constexpr int backward_packs(int pack) { return pack == 1 ? 8 : 16 / pack; }

// Forward, 32 elements pay for its setup and its fold. A modulation has one pack more, so that a
// single warp takes rows of 1152 or 1280. A rotation keeps more values for each, and so has half.
constexpr int forward_packs(int pack, Conditioning conditioning) {
  if (conditioning == Conditioning::rotation) return backward_packs(pack);
  return pack == 1 ? 16 : 32 / pack + (conditioning == Conditioning::modulation ? 1 : 0);
}

// In a block. Backward, that many fill an SM's registers, and a residual's gate needs more.
constexpr int most_conditioned_threads(int set_sums) { return set_sums > 2 ? 384 : 512; }

// For each thread, when a block adds up its teams' sums. The last has the pack's column, and
// spreads the threads over the banks.
constexpr int set_sums_entries(int pack) { return pack + 1; }

// In bytes of shared memory.
struct ConditionedStaging {
  int count = 1;  // of stages
  unsigned start = 0;
  unsigned warp_bytes = 0;
  unsigned stage_bytes = 0;  // of one warp
  unsigned last_stage = 0;
  std::array<int, kMostStaged> operands = {};
};

// Forward, it counts only the rows of the first turn.
struct ConditionedRows {
  Divisor by_inner;
  Divisor by_set;           // forward: the rows in a set. Backward: its blocks
  unsigned inner;           // the rows along the last index
  unsigned in_set;          // rows
  unsigned all;             // rows
  unsigned set_blocks = 1;  // backward
  int turns = 1;
  std::array<unsigned, 3> step = {};  // forward: from a team's row to its next
  int packs;
  bool is_paired;  // a thread's packs come in pairs that rotate into each other
  float inverse_width;
  ConditionedStaging staging = {};
};

struct ConditionedPlan {
  int pack = 1;       // elements in an access
  Geometry geometry;  // a row in several pieces is read twice
  ConditionedRows rows = {};
  int shared_bytes = 0;
  MergePlan merge;  // each set's sums, and all sets'
  bool overlaps_launches = false;
  std::size_t statistics_bytes = 0;  // one for each piece of each row, if there are several
  std::size_t partials_bytes = 0;    // the columns' sums of each block along the rows

  [[nodiscard]] std::size_t workspace_bytes() const { return statistics_bytes + partials_bytes; }
};

ConditionedPlan make_plan(const ConditionedNormForward& args, const Card& card,
                          const RowForced& forced);
ConditionedPlan make_plan(const ConditionedNormBackward& args, const Card& card,
                          const RowForced& forced);
std::string describe(const ConditionedPlan& plan);

}  // namespace foldnorm::plan
