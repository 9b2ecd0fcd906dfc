// From an image norm and a card to the launches that compute it.
//
// A *layer* is the adjacent channels that a block takes: whole groups, or an equal part of one. The
// block has one piece of a sample's positions, in tiles. A thread keeps to one *slot* of a channel
// or four, and *walks* along its positions.
#pragma once

#include <array>
#include <optional>

#include "common/plan/geometry.h"
#include "common/plan/segments.h"
#include "common/plan/tile.h"
#include "image_norm/terms.h"

namespace foldnorm::plan {

struct ImageForced;

// The elements of one access to shared memory.
struct Grain {
  int channels;
  int positions;
  int shared_tile_registers[2];  // forward and backward: the fewest that need no spill
};

inline constexpr std::array kGrains = {Grain{1, 1, {64, 80}}, Grain{1, 4, {64, 80}},
                                       Grain{4, 1, {80, 96}}};
inline constexpr int kMaxImageThreads = 512;
// The most grains of four that a thread holds in registers.
inline constexpr int kRegisterTileGrains = 8;

// The fewest that need no spill.
constexpr int register_tile_registers(Grain grain, bool is_backward, int size) {
  const int for_terms = grain.channels == 1 ? 0 : is_backward ? 24 : 16;
  return (is_backward ? 40 + 16 * size : 40 + 8 * size) + for_terms;
}

enum class Step : std::uint8_t {
  whole,  // folds, joins the pieces in a cluster, and maps
  fold,   // leaves partial statistics, as [sample][piece][segment]
  map,    // after they were merged
};

// Offsets into shared memory, which starts with the cluster's barriers and mail.
struct ImageRooms {
  int totals;  // one for each group of the layer
  int table;
  int stages;  // or, for a register tile, what came through the gate
  int result;  // or one of the two below

  static constexpr int kUnstaged = -1;  // results go from registers to global memory
  static constexpr int kInPlace = -2;   // they take the input's place in its stage
};

struct ImageTiling {
  Step step;
  bool reversed;      // the first block takes the last piece
  bool slots_first;   // neighbouring threads have neighbouring slots, not the same one
  bool merges_slot;   // forward: a slot's channels have one entry in the table
  bool is_one_team;   // a register tile's layer is one group, whose warps fold without the table
  unsigned channels;  // in a layer
  unsigned layers;
  unsigned slots;
  unsigned walkers;  // in a slot
  unsigned pieces;
  unsigned turns;  // backward: samples that a block takes, adding up their parameter gradients
  Divisor by_pieces;
  Divisor by_layers;
  Divisor by_walkers;
  Divisor inner;  // slots or walkers, whichever come first
  Divisor by_group_channels;
  unsigned tile_positions;
  unsigned last_positions;
  unsigned tiles;  // in a sample
  unsigned piece_tiles;
  unsigned stages;
  int register_tile_step;  // bytes between a thread's grains, if it holds them
  ImageRooms rooms;
  Segments by_group;  // the threads' entries, by group or by part of one
  Segments by_channel;
  Segments mail;  // the pieces' totals, by group
  TileLayout input;
  TileLayout incoming;  // backward: the output's gradient
  TileLayout result;

  [[nodiscard]] constexpr int stage_bytes() const {
    return input.shared_bytes + incoming.shared_bytes;
  }
};

struct ImagePass {
  ImageTiling tiling = {};
  int grain = 0;         // an index into kGrains
  bool holds = false;    // its one tile in registers
  bool streams = false;  // a residual's pass, whose one tile goes through registers in batches
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  unsigned blocks = 0;
};

// A block takes one group of every sample, so that a small problem needs no second launch.
struct SmallImage {
  int threads;
  Segments by_instance;  // of elements; an instance is one channel of one sample
  Segments by_sample;    // of instances
  Segments by_channel;
};

// Five, since the groups of most diffusion models have a multiple of five channels.
inline constexpr int kGroupRowPacks = 5;
inline constexpr int kMaxGroupRowThreads = 256;

// A forward pass that takes each group as one row.
struct GroupRows {
  Geometry geometry;
  int width;         // a group's elements
  int channels;      // in a group
  DType parameters;  // of all: the input's, or float32
  Divisor by_positions;
  Divisor by_groups;
};

struct ImagePlan {
  std::optional<SmallImage> small;  // in place of all below
  std::optional<GroupRows> rows;    // likewise
  std::optional<ImagePass> first;   // whole or fold
  MergePlan merge;                  // each group's partials, and each channel's
  std::optional<ImagePass> map;
  MergePlan merge_sides;  // backward, with sides: each instance's partials, and each channel's
  // Whether the first launch overlaps the caller's previous kernel. A fold or a backward pass gains
  // nothing by it, and a map starts to load before it waits.
  bool overlaps_caller = false;
  bool overlaps_launches = false;  // the later ones
  std::size_t partials_bytes = 0;
  std::size_t totals_bytes = 0;  // backward: the merged sums of every group, then every channel

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes + totals_bytes; }
};

ImagePlan make_plan(const ImageNormForward& args, const Card& card, const ImageForced& forced);
ImagePlan make_plan(const ImageNormBackward& args, const Card& card, const ImageForced& forced);
std::string describe(const ImagePlan& plan);

}  // namespace foldnorm::plan
