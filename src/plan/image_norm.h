// From an image norm and a card to the launches that compute it.
//
// A *layer* is the adjacent channels that a block takes: whole groups, or an equal part of one. The
// block has one piece of a sample's positions, in tiles. A thread keeps to one *slot* of a channel
// or four, and *walks* along its positions.
#pragma once

#include <array>
#include <optional>

#include "ops/image_norm.h"
#include "plan/forced.h"
#include "plan/segments.h"
#include "plan/tile.h"

namespace foldnorm::plan {

// The elements of one access to shared memory.
struct Grain {
  int channels;
  int positions;
  int forward_registers;  // the fewest that need no spill
  int backward_registers;
};

inline constexpr std::array kGrains = {Grain{1, 1, 64, 80}, Grain{1, 4, 64, 80},
                                       Grain{4, 1, 80, 96}};
inline constexpr int kMaxImageThreads = 512;

enum class Step : std::uint8_t {
  whole,  // folds, joins the pieces in a cluster, and maps
  fold,   // leaves partial statistics, as [sample][piece][segment]
  map,    // after they were merged
};

// Offsets into shared memory, which starts with the cluster's barriers and mail.
struct ImageRooms {
  int totals;  // one for each group of the layer
  int table;
  int stages;
  int result;  // or one of the two below

  static constexpr int kUnstaged = -1;  // results go from registers to global memory
  static constexpr int kInPlace = -2;   // they take the input's place in its stage
};

struct ImageTiling {
  Step step;
  TileLayout input;
  TileLayout incoming;  // backward: the output's gradient
  TileLayout result;
  ImageRooms rooms;
  int channels;  // in a layer
  int layers;
  int slots;
  int walkers;         // in a slot
  bool slots_first;    // neighbouring threads have neighbouring slots, not the same one
  bool merges_slot;    // forward: a slot's channels have one entry in the table
  SmallDivisor inner;  // slots or walkers, whichever come first
  int group_channels;
  SmallDivisor group_of_channel;  // within a layer
  int tile_positions;
  int last_positions;
  unsigned tiles;  // in a sample
  int piece_tiles;
  int pieces;
  int stages;
  int turns;          // backward: samples that a block takes, adding up their parameter gradients
  Segments by_group;  // the threads' entries, by group or by part of one
  Segments by_channel;
  Segments mail;  // the pieces' totals, by group

  [[nodiscard]] constexpr int stage_bytes() const {
    return input.shared_bytes + incoming.shared_bytes;
  }
};

struct ImagePass {
  ImageTiling tiling = {};
  int grain = 0;  // an index into kGrains
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  unsigned blocks = 0;
};

struct ImagePlan {
  std::optional<ImagePass> first;  // whole or fold
  MergePlan merge;                 // each group's partials, and each channel's
  std::optional<ImagePass> map;
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;
  std::size_t totals_bytes = 0;  // backward: the merged sums of every group, then every channel

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes + totals_bytes; }
};

ImagePlan make_plan(const ImageNormForward& args, const Card& card, const Forced& forced);
ImagePlan make_plan(const ImageNormBackward& args, const Card& card, const Forced& forced);
std::string describe(const ImagePlan& plan);

}  // namespace foldnorm::plan
