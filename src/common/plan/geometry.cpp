#include "common/plan/geometry.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>

namespace foldnorm::plan {

int team_of(std::int64_t threads) {
  if (threads > kWarp) return static_cast<int>(round_up(threads, kWarp));
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max<std::int64_t>(threads, 1))));
}

int teams_in_block(int threads, int block_threads, std::int64_t rows) {
  const int in_warp = std::max(1, kWarp / threads);
  const std::int64_t fitting = std::max(1, block_threads / threads / in_warp);
  return in_warp * static_cast<int>(std::clamp<std::int64_t>(ceil_div(rows, in_warp), 1, fitting));
}

Geometry merging(std::int64_t rows, std::int64_t partials) {
  // Up to four loads a thread are in flight together, which beats a barrier between more warps.
  // A whole warp folds without a loop.
  const int threads =
      team_of(std::clamp<std::int64_t>(ceil_div(partials, 4), rows <= 1024 ? kWarp : 1, 1024));
  const int teams = teams_in_block(threads, 128, rows);
  return {.threads = threads, .teams = teams, .row_blocks = ceil_div(rows, teams)};
}

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("no such plan: ") + what);
}

void check(const Geometry& geometry, int max_block_threads, const Card& card) {
  require(geometry.threads == team_of(geometry.threads),
          "a team is a power of two below a warp, or whole warps");
  require(geometry.block_threads() % kWarp == 0, "a block is whole warps");
  require(geometry.block_threads() <= max_block_threads, "too many threads for this kernel");
  require(geometry.cluster <= card.max_cluster, "the card has no cluster of that size");
  require(geometry.cluster == 1 || geometry.threads >= kWarp, "a cluster's teams are whole warps");
  require(!geometry.reduces_in_grid || (card.runs_grid_at_once && geometry.threads >= kWarp),
          "a grid reduction needs whole warps, and a card that runs a grid at once");
  require(geometry.row_blocks * geometry.pieces <= std::numeric_limits<std::int32_t>::max(),
          "too many blocks for one grid");
}

std::string describe(const Geometry& geometry) {
  return "packs=" + std::to_string(geometry.packs) +
         " threads=" + std::to_string(geometry.threads) +
         " teams=" + std::to_string(geometry.teams) + " pieces=" + std::to_string(geometry.pieces) +
         " split=" + (geometry.split() ? "1" : "0") +
         (geometry.reduces_in_grid ? " grid_reduction=1" : "") +
         " row_blocks=" + std::to_string(geometry.row_blocks);
}

}  // namespace foldnorm::plan
