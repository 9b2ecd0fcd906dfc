// From conditioned rows and a card to their launches. Forward, a team takes one row. Backward, a
// block keeps to one set, and its teams take that set's rows in turns.
#pragma once

#include "common/plan/segments.h"
#include "row_norm/set_gradients.h"

namespace foldnorm::plan {

struct RowForced;

// The elements that a thread holds: as many as leave enough warps on an SM. A backward pass
// keeps several values for each, and a rotation its partner too.
constexpr int conditioned_elements(int pack, bool is_backward, bool rotates) {
  return pack == 1 ? 8 : pack == 8 && !is_backward && !rotates ? 32 : 16;
}

// In a block. Backward, that many fill an SM's registers, and a residual's gate needs more.
constexpr int most_conditioned_threads(int set_sums, bool is_backward) {
  return is_backward && set_sums > 2 ? 384 : 512;
}

// The block's teams add up their sums of that many columns at a time.
inline constexpr int kColumnsInRound = 4;

struct ConditionedRows {
  Divisor by_inner;         // the rows along the last index
  Divisor by_set;           // forward: the rows in a set. Backward: its blocks
  unsigned in_set;          // rows
  unsigned all;             // rows
  unsigned set_blocks = 1;  // backward
  int turns = 1;            // likewise
  int packs;
  int ahead;       // backward: the turns by which loads are announced to the cache
  bool is_paired;  // a thread's packs come in pairs that rotate into each other
  float inverse_width;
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
