// From a Tanimoto problem and a card to the launches that solve it.
#pragma once

#include <array>

#include "foldnorm/tanimoto.h"
#include "plan/forced.h"
#include "plan/geometry.h"

namespace foldnorm::plan {

// The compiled numbers of packs that a thread loads from each input before it uses any.
inline constexpr std::array kStreamedPacks = {1, 2, 4};
inline constexpr int kMaxStreamedThreads = 512;

struct TanimotoPlan {
  Geometry geometry;
  int piece_width = 0;
  int variant = 0;  // an index into kStreamedPacks
  bool reversed = false;
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;  // a statistic for each piece of a split row

  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes; }
};

TanimotoPlan make_plan(const TanimotoForward& args, const Card& card, const Forced& forced);
TanimotoPlan make_plan(const TanimotoBackward& args, const Card& card, const Forced& forced);
std::string describe(const TanimotoPlan& plan);

}  // namespace foldnorm::plan
