// How a tile of an operand lies in shared memory. Shared by the plans and the kernels.
//
// A *tile* is a run of *items* (positions, or short rows) of `depth` elements each. It is copied as
// *segments* that are contiguous in global memory, in aligned packs. Each byte keeps its address
// modulo 16, so operands may have any alignment.
#pragma once

#include <cstdint>

#include "common/plan/card.h"
#include "common/portable.h"

namespace foldnorm::plan {

// Strides count elements. One of the two is 1, unless its dimension has only one index.
struct TiledOperand {
  const void* data;
  int size;  // of an element
  std::int64_t items;
  std::int64_t item_stride;
  int depth;
  std::int64_t depth_stride;
  std::int64_t samples = 1;  // no tile spans two
  std::int64_t sample_stride = 0;
  int layers = 1;  // of `depth` each, one after the other. No tile spans two
};

// All in bytes.
struct TileLayout {
  const char* begin;  // of the whole operand
  const char* end;
  // A tile that starts between these two has all its packs inside the operand.
  const char* first_inner;
  const char* inner_end;
  std::int64_t sample_stride;
  std::int64_t item_stride;
  std::int64_t layer_stride;
  std::int64_t segment_stride;
  int pitch;       // between segments in shared memory
  int item_step;   // likewise
  int depth_step;  // likewise
  // A tile of n items has `segments + n * item_segments` of `bytes + n * item_bytes` each.
  int segments;
  int item_segments;
  int bytes;
  int item_bytes;
  int slack;               // how far into its first pack a segment may start
  int packs;               // the most that a segment touches
  unsigned packs_inverse;  // 2^31 / packs, rounded up
  int segments_in_pass;    // that a block's threads cover, one for each pack
  int pass_pitch;
  std::int64_t pass_stride;
  int shared_bytes;
};

// For tiles of up to `items`, where `lanes` neighbouring threads read neighbouring elements of one.
TileLayout lay_out_tile(const TiledOperand& operand, int items, int lanes, int block_threads);

// Whether four elements along dimension 1 or 2 can always be taken in one access. True if absent.
bool has_aligned_fours(const ConstVolume& volume, int dimension);

}  // namespace foldnorm::plan
