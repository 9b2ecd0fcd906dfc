// What a test can force on the plans of Tanimoto similarity.
#pragma once

#include "common/plan/forced.h"

namespace foldnorm::plan {

struct TanimotoForced : Forced {
  using Forced::Forced;

  Choice packs = take("packs", 1, 32);         // that a thread has in flight
  Choice pieces = take("pieces", 1, 1 << 20);  // blocks for each row or column

  // Along rows.
  Choice tiled = flag("tiled");               // through shared memory
  Choice threads = take("threads", 1, 1024);  // in a team
  Choice teams = take("teams", 1, 1024);      // in a block
  Choice split = flag("split");
  Choice reversed = flag("reversed");  // backward: starts at the last row

  // Down columns.
  Choice scalar = flag("scalar");            // one element for each access
  Choice lanes = take("lanes", 1, 512);      // a block's threads across the columns
  Choice depth = take("depth", 1, 1024);     // and down them
  Choice waves = take("waves", 1, 1 << 16);  // the grid, over what runs at once

  // Exact.
  Choice block_threads = take("block_threads", 1, 1024);
};

}  // namespace foldnorm::plan
