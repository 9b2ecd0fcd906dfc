// What a test can force on the plans of the losses.
#pragma once

#include "common/plan/forced.h"

namespace foldnorm::plan {

struct LossForced : Forced {
  using Forced::Forced;

  Choice tiled = flag("tiled");  // through shared memory

  // Tiled.
  Choice block_threads = take("block_threads", 1, 1024);
  Choice lanes = take("lanes", 1, 512);        // threads that share a position's classes
  Choice rounds = take("rounds", 1, 64);       // of the block's threads over one tile
  Choice stages = take("stages", 1, 4);        // tiles in shared memory at once
  Choice pieces = take("pieces", 1, 1 << 20);  // blocks for each sample
  Choice waves = take("waves", 1, 1 << 16);    // the grid, over what runs at once
  Choice reversed = flag("reversed");          // backward: starts at the last tile

  // Streamed.
  Choice threads = take("threads", 1, 1024);  // in a team
  Choice teams = take("teams", 1, 1024);      // in a block
  Choice sweeps = take("sweeps", 1, 64);      // of a team over its piece of a plane
};

}  // namespace foldnorm::plan
