// From a channel norm and a card to its launches. A block takes tiles of all channels by some
// positions. A thread keeps to one *slot* of a position or four, and *walks* along the channels.
#pragma once

#include "common/plan/segments.h"
#include "common/plan/tile.h"
#include "foldnorm/channel_norm.h"

namespace foldnorm::plan {

struct RowForced;

inline constexpr int kMaxChannelThreads = 512;

// Offsets into shared memory, which starts with the input's tile.
struct ChannelRooms {
  int incoming;
  int table;
  int totals;      // two floats for each position
  int scales;      // backward: every position's mean, then every one's rstd
  int parameters;  // two floats for each channel. Backward: the weights, and any fused biases
  int gradients;   // backward: two floats for each channel
  int gated;       // backward, fused: the tile of the affine step's gradient, as floats
};

struct ChannelTiling {
  TileLayout input;
  TileLayout incoming;
  TileLayout gated;  // only its steps in shared memory
  ChannelRooms rooms;
  int slots;
  int walkers;
  Divisor by_slots;
  int tile_positions;
  int last_positions;
  unsigned tiles;  // in a sample
  unsigned all_tiles;
  int channel_lanes;  // backward: that share a channel's sums over a tile
  Segments by_position;
};

struct ChannelPlan {
  ChannelTiling tiling = {};
  int run = 1;  // positions in a slot
  int threads = 0;
  int shared_bytes = 0;
  unsigned blocks = 0;  // each takes every `blocks`-th tile
  MergePlan merge;
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;  // two floats for each block and channel

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes; }
};

int most_norm_channels(const Card& card, bool is_fused);
ChannelPlan make_plan(const ChannelNormForward& args, const Card& card, const RowForced& forced);
ChannelPlan make_plan(const ChannelNormBackward& args, const Card& card, const RowForced& forced);
std::string describe(const ChannelPlan& plan);

}  // namespace foldnorm::plan
