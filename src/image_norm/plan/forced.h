// What a test can force on the plans of the image norms.
#pragma once

#include "common/plan/forced.h"

namespace foldnorm::plan {

struct ImageForced : Forced {
  using Forced::Forced;

  // The kernel.
  Choice small = flag("small");                  // a block takes one group of every sample
  Choice rows = flag("rows");                    // forward: each group is one row
  Choice register_tile = flag("register_tile");  // in the first pass
  Choice register_map = flag("register_map");    // the same in a map of its own
  Choice scalar = flag("scalar");                // one element for each access

  // The cut.
  Choice split = flag("split");
  Choice channels = take("channels", 1, 2048);  // in a layer
  Choice pieces = take("pieces", 1, 1 << 20);   // of a sample's positions, or of a group's row
  Choice threads = take("threads", 1, 1024);    // in a block
  Choice turns = take("turns", 1, 1024);        // backward: samples for each block
  Choice packs = take("packs", 1, 32);          // for each thread of a group's row
  Choice grains = take("grains", 1, 32);        // for each thread of a register tile

  // Shared tiles.
  Choice tile_kib = take("tile_kib", 1, 256);        // of a split pass
  Choice tiles = take("tiles", 1, 64);               // in a piece of the first pass
  Choice map_tiles = take("map_tiles", 1, 1 << 16);  // the same in a map of its own
  Choice stages = take("stages", 1, 4);              // tiles in shared memory at once

  // The pass that meets a residual.
  Choice streamed_threads = take("streamed_threads", 1, 512);  // in a block
  Choice streamed_grains = take("streamed_grains", 1, 1024);   // for each thread
  Choice streamed_walkers = take("streamed_walkers", 1, 512);  // the fewest along a plane
};

}  // namespace foldnorm::plan
