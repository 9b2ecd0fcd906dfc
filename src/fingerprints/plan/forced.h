// What a test can force on the plans of the fingerprint searches.
#pragma once

#include "common/plan/forced.h"

namespace foldnorm::plan {

struct FingerprintForced : Forced {
  using Forced::Forced;

  Choice mma = flag("mma");                    // 0 counts by popcount
  Choice groups = take("groups", 1, 1024);     // of queries, in a block
  Choice pieces = take("pieces", 1, 1 << 20);  // blocks that share out the targets

  // Top-k.
  Choice growth = take("growth", 2, 4096);  // from one sample to the next
  Choice batch = take("batch", 1, 64);      // the most queries at a time
  Choice crowded = flag("crowded");         // leaves too little room for the candidates
};

}  // namespace foldnorm::plan
