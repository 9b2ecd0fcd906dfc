// What a test can force on the plans of the row norms.
#pragma once

#include "common/plan/forced.h"

namespace foldnorm::plan {

struct RowForced : Forced {
  using Forced::Forced;

  // The kernel.
  Choice pipelined = flag("pipelined");
  Choice unaligned = flag("unaligned");  // 1: for wide aligned rows too
  Choice full = flag("full");            // 0: not that kernel
  Choice scalar = flag("scalar");        // one element for each access
  Choice columns = flag("columns");      // backward: the register kernel and its column blocks
  Choice general = flag("general");      // the staging that takes any dtypes and alignment
  Choice preloads = flag("preloads");    // the parameters, before the fold

  // The cut of a row.
  Choice packs = take("packs", 1, 32);        // for each thread; elements, if the width is ragged
  Choice threads = take("threads", 1, 1024);  // in a team
  Choice teams = take("teams", 1, 1024);      // in a block
  Choice split = flag("split");
  Choice grid_reduction = flag("grid_reduction");

  // The way through the rows.
  Choice stages = take("stages", 1, 4);              // rows of shared memory for each team
  Choice waves = take("waves", 1, 1 << 16);          // the grid, over what runs at once
  Choice row_blocks = take("row_blocks", 1, 65535);  // blocks that share out the rows
  Choice reversed = flag("reversed");                // starts at the last row
  Choice ahead = take("ahead", 0, 16);   // cooperative: packs of the next row that go to L2 early
  Choice lanes = take("lanes", 1, 512);  // threads across the row in a column block

  // The channel norms, which also take `scalar`.
  Choice block_threads = take("block_threads", 1, 1024);
  Choice tile_kib = take("tile_kib", 1, 256);
  Choice turns = take("turns", 1, 1024);  // backward: tiles for each block

  // Conditioned rows take `scalar`, `packs`, `threads` as the most, `teams`, `stages`,
  // `row_blocks` for each set, and `turns` as the most in a rotation's forward pass.

  [[nodiscard]] bool needs_pipeline() const {
    return pipelined == 1 || general == 1 || split == 1 || grid_reduction == 1;
  }
};

}  // namespace foldnorm::plan
