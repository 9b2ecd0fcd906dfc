#include "plan/tanimoto.h"

#include <algorithm>

namespace foldnorm::plan {
namespace {

// More additions into one float32 accumulator would cost accuracy.
constexpr std::int64_t kMostPacksInTurn = 64;

TanimotoPlan lay_out(std::int64_t rows, std::int64_t width, DType dtype, int packs, int threads,
                     std::int64_t pieces, const Forced& forced) {
  const auto* variant = std::ranges::find(kStreamedPacks, packs);
  require(variant != kStreamedPacks.end(), "no kernel has that many packs in flight");
  // Pieces start a whole number of a warp's accesses apart, which keeps those on cache lines.
  const std::int64_t piece_width =
      round_up(ceil_div(std::max<std::int64_t>(width, 1), pieces), kWarp * pack_elements(dtype));
  require(piece_width < (1 << 28), "a piece is too long");
  const int teams = forced.teams.value_or(teams_in_block(threads, 128, rows));
  return {.geometry = {.packs = packs,
                       .threads = threads,
                       .teams = teams,
                       .pieces = static_cast<int>(
                           std::max<std::int64_t>(ceil_div(width, piece_width), 1)),
                       .row_blocks = ceil_div(rows, teams)},
          .piece_width = static_cast<int>(piece_width),
          .variant = static_cast<int>(variant - kStreamedPacks.begin())};
}

}  // namespace

TanimotoPlan make_plan(const TanimotoForward& args, const Card& card, const Forced& forced) {
  const std::int64_t row_packs =
      std::max<std::int64_t>(1, ceil_div(args.width, pack_elements(args.x.dtype)));
  const int packs = forced.packs.value_or(4);
  const int threads =
      forced.threads.value_or(team_of(std::min<std::int64_t>(ceil_div(row_packs, packs), 256)));
  const std::int64_t filling = std::clamp<std::int64_t>(4 * card.multiprocessors / args.rows, 1,
                                                        ceil_div(row_packs, threads * packs));
  const std::int64_t pieces =
      forced.pieces.value_or(std::max(filling, ceil_div(row_packs, threads * kMostPacksInTurn)));

  TanimotoPlan plan = lay_out(args.rows, args.width, args.x.dtype, packs, threads, pieces, forced);
  Geometry& geometry = plan.geometry;
  if (forced.split == 0) geometry.cluster = geometry.pieces;
  check(geometry, kMaxStreamedThreads, card);
  plan.overlaps_launches = card.overlaps_launches;
  if (geometry.split()) plan.partials_bytes = args.rows * geometry.pieces * kStatisticBytes;
  return plan;
}

TanimotoPlan make_plan(const TanimotoBackward& args, const Card& card, const Forced& forced) {
  const std::int64_t row_packs = ceil_div(args.width, pack_elements(args.x.dtype));
  const int packs = forced.packs.value_or(2);
  const int threads =
      forced.threads.value_or(team_of(std::min<std::int64_t>(ceil_div(row_packs, packs), 128)));
  const std::int64_t pieces = forced.pieces.value_or(ceil_div(row_packs, threads * packs));
  TanimotoPlan plan = lay_out(args.rows, args.width, args.x.dtype, packs, threads, pieces, forced);
  check(plan.geometry, kMaxStreamedThreads, card);
  plan.reversed = forced.reversed.value_or(1) != 0;
  return plan;
}

std::string describe(const TanimotoPlan& plan) {
  return "streamed " + describe(plan.geometry) + (plan.reversed ? " reversed=1" : "");
}

}  // namespace foldnorm::plan
