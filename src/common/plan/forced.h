// Choices that a test or a tuning sweep takes away from the plan.
#pragma once

#include <optional>
#include <string_view>

#include "common/plan/card.h"

namespace foldnorm::plan {

struct Forced {
  std::optional<int> staged;      // 1: the staged skeleton
  std::optional<int> shifted;     // 1: the shifted kernel, for wide aligned rows too
  std::optional<int> singles;     // direct: 1 takes elements one at a time
  std::optional<int> preloads;    // direct: 1 loads the parameters before the fold
  std::optional<int> even;        // 0: not the direct kernel for full threads
  std::optional<int> general;     // 1: the staging that takes any dtypes and alignment
  std::optional<int> packs;       // for each thread and row; elements, if the width is ragged
  std::optional<int> threads;     // for each row, within one block
  std::optional<int> teams;       // rows side by side in a block; fingerprints: groups
  std::optional<int> pieces;      // Tanimoto and losses: blocks for each row, column or sample
  std::optional<int> split;       // 1: pieces of a row meet in the workspace, not in a cluster
  std::optional<int> relay;       // 1 has their statistics meet there within one kernel
  std::optional<int> ahead;       // a forward relay: packs of the next row that go to L2 before it
  std::optional<int> stages;      // rows of shared memory for each team; losses: tiles
  std::optional<int> waves;       // the grid over what runs at once; images: `rounds` of the map
  std::optional<int> row_blocks;  // staged: the grid's height itself; column blocks: theirs
  std::optional<int> columns;     // backward: 1 is the direct kernel, with blocks that sum columns
  std::optional<int> lanes;       // threads across a row in column blocks; losses: for a position
  std::optional<int> reversed;    // staged, and other backward passes: 1 starts at the end
  std::optional<int> tiled;       // Tanimoto and losses: 1 goes through shared memory
  std::optional<int> rounds;    // losses: of a tile or piece; images: a piece's tiles; top-k: batch
  std::optional<int> channels;  // image norms: in a layer
  std::optional<int> held;      // image norms: 1 holds the first pass's piece in registers
  std::optional<int> held_map;  // the same for a map of its own
  std::optional<int> tile;      // split image norms, channel norms: its size in KiB
  std::optional<int> turns;     // the same, backward: samples or tiles for each block
  std::optional<int> small;     // image norms: 1 has a block take a group of all samples
  std::optional<int> rows;      // image norms, forward: 1 takes each group as one row
  std::optional<int> mma;       // fingerprints: 0 counts by popcount
  std::optional<int> growth;    // top-k: from one sample to the next
  std::optional<int> crowded;   // top-k: 1 leaves too little room for the candidates
  int count = 0;                // of the choices above that are set

  // These plan for a lesser card than the one that runs the plan.
  std::optional<int> hopper;  // 0: as before sm_90, without clusters and overlapping launches
  std::optional<int> ampere;  // 0: as before sm_80, without the 1-bit and bfloat16 MMAs too
  std::optional<int> sms;     // multiprocessors, without clusters
  std::optional<int> shared;  // KiB of shared memory

  // Reads "name=value name=value". Throws std::invalid_argument.
  static Forced parse(std::string_view text);

  [[nodiscard]] bool needs_staging() const {
    return staged == 1 || general == 1 || split == 1 || relay == 1;
  }
  [[nodiscard]] bool leaves_all_free() const { return count == 0; }
  [[nodiscard]] Card restrict(Card card) const;
};

}  // namespace foldnorm::plan
