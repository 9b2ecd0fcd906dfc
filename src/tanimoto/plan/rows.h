// From a Tanimoto problem and a card to the launches that solve it.
#pragma once

#include <array>

#include "common/plan/geometry.h"
#include "common/plan/tile.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::plan {

struct TanimotoForced;

// The compiled numbers of packs that a thread loads from each input before it uses any.
inline constexpr std::array kStreamedPacks = {1, 2, 4};
inline constexpr int kMaxStreamedThreads = 512;

// A block's rows in shared memory, in this order. A gradient that is absent takes no room.
struct RowTiles {
  TileLayout x;
  TileLayout y;
  TileLayout grad_x;
  TileLayout grad_y;
  // Each team starts this many columns after the one before, if their rows start in the same banks.
  int skew = 0;

  [[nodiscard]] constexpr int shared_bytes() const {
    return x.shared_bytes + y.shared_bytes + grad_x.shared_bytes + grad_y.shared_bytes;
  }
};

struct TanimotoPlan {
  Geometry geometry;
  std::optional<RowTiles> tiles;  // else the rows are streamed
  int piece_width = 0;
  int variant = 0;  // an index into kStreamedPacks
  bool reversed = false;
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;  // a statistic for each piece of a split row

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes; }
};

TanimotoPlan make_plan(const TanimotoForward& args, const Card& card, const TanimotoForced& forced);
TanimotoPlan make_plan(const TanimotoBackward& args, const Card& card,
                       const TanimotoForced& forced);
std::string describe(const TanimotoPlan& plan);

// Gives the architecture of the code that a device has loaded for some kernels.
using ArchitectureOn = int (*)(int device);

// For a user's own similarity: checks the arguments, and plans if a CUDA device has work to do. Its
// kernels are not the library's, and may be built for an older card.
FOLDNORM_API std::optional<TanimotoPlan> checked_plan(const TanimotoForward& args,
                                                      const Context& context,
                                                      ArchitectureOn architecture_on);
FOLDNORM_API std::optional<TanimotoPlan> checked_plan(const TanimotoBackward& args,
                                                      const Context& context,
                                                      ArchitectureOn architecture_on);

}  // namespace foldnorm::plan
