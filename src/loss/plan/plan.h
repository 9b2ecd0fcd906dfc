// From a segmentation loss and a card to the launches that compute it.
#pragma once

#include <algorithm>
#include <array>

#include "common/plan/geometry.h"
#include "common/plan/tile.h"
#include "loss/formulas.h"

namespace foldnorm::plan {

struct LossForced;

// What one thread holds at a time. About 16 elements share the cost of a round's branches.
struct LossVariant {
  int classes;
  int positions;
};

inline constexpr std::array kLossVariants = {
    LossVariant{1, 8},  LossVariant{2, 8}, LossVariant{3, 4},  LossVariant{4, 4},
    LossVariant{6, 2},  LossVariant{8, 2}, LossVariant{10, 1}, LossVariant{12, 1},
    LossVariant{14, 1}, LossVariant{16, 1}};
inline constexpr int kLossRegisters = 128;
inline constexpr int kMaxLossThreads = 256;

// The forward pass from labels has registers for twice the positions, whose latencies then overlap.
constexpr LossVariant loss_variant(int index, bool is_forward_from_labels) {
  const LossVariant variant = kLossVariants[index];
  return {variant.classes,
          is_forward_from_labels ? std::max(variant.positions, 2) : variant.positions};
}

// Shared memory holds `stages` pairs of an input and a target tile, then the gradient's tile and
// the slopes. A block takes every `pieces`-th tile of one sample.
struct LossTiling {
  TileLayout input;
  TileLayout target;
  TileLayout gradient;
  int lanes;  // that share a position, each with every `lanes`-th class
  unsigned tile_positions;
  int tiles;  // in a sample
  int pieces;
  int stages;
  bool reversed;

  [[nodiscard]] constexpr int stage_bytes() const {
    return input.shared_bytes + target.shared_bytes;
  }
};

// Without a softmax, each class's plane is on its own and can be streamed. A team takes one piece.
inline constexpr int kPlanePacks = 4;  // in flight for each thread

struct LossPlanes {
  Geometry geometry;
  int piece_width;
};

struct LossPlan {
  std::optional<LossPlanes> planes;  // in place of tiles
  LossTiling tiling = {};
  int variant = 0;
  LossVariant held = {};
  int threads = 0;
  int rounds = 0;  // of all threads through a tile
  int shared_bytes = 0;
  bool overlaps_launches = false;
  bool merges_once = false;        // one block both scores and reduces
  std::size_t partials_bytes = 0;  // a statistic for each block and class
  std::size_t losses_bytes = 0;    // one for each row of sums, on their way to the reduction

  [[nodiscard]] int pieces() const { return planes ? planes->geometry.pieces : tiling.pieces; }
  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes + losses_bytes; }
};

LossPlan make_plan(const OverlapLossForward& args, const Card& card, const LossForced& forced);
LossPlan make_plan(const OverlapLossBackward& args, const Card& card, const LossForced& forced);
std::string describe(const LossPlan& plan);

}  // namespace foldnorm::plan
