// The figures are from an H100.
#include "image_norm/plan/cuts.h"

#include "common/plan/forced.h"
#include "image_norm/plan/register_tiles.h"
#include "image_norm/plan/shared_tiles.h"

namespace foldnorm::plan {
namespace {

// Partial gradients take at most half the input's size, or 2 MiB.
int turns_for_gradients(const ImageTraffic& traffic) {
  const ImageNorm& problem = traffic.problem;
  const std::int64_t room =
      std::max<std::int64_t>(traffic.elements() * size_of(problem.input.dtype) / 2, 2 << 20);
  return static_cast<int>(ceil_div(problem.samples * problem.channels * kStatisticBytes, room));
}

}  // namespace

std::optional<ImagePass> whole_pass(const ImageTraffic& traffic, bool sums_parameters,
                                    const Card& card, const Forced& forced) {
  if (forced.split == 1 || joins_samples(traffic.problem)) return std::nullopt;
  const int turns = sums_parameters ? forced.turns.value_or(turns_for_gradients(traffic)) : 1;
  const HeldCuts held_cuts(traffic, card, forced);
  const auto held = turns == 1 ? held_cuts.whole() : std::nullopt;
  if (forced.held == 1) return held;
  const bool is_small_cluster =
      held && (held->cluster <= kPortableCluster ||
               (traffic.is_planar() && held->threads <= kHeldPlaneThreads));
  const std::int64_t load = traffic.elements() / card.multiprocessors;
  const bool suits_registers =
      traffic.is_backward() ||
      (traffic.is_planar() ? load <= kLargeLoad
                           : load <= kSmallLoad || (held && held->cluster == 1));
  if ((is_small_cluster && suits_registers) || (held && held_cuts.runs_at_once(*held))) return held;
  // The largest clusters start so slowly that a second read from L2 is up to a fifth quicker.
  if (!is_small_cluster && turns == 1 && forced.split != 0 && stays_in_cache(traffic, card) &&
      (held || held_cuts.split(Step::fold))) {
    return std::nullopt;
  }
  const auto tiled = TiledCuts(traffic, card, forced).whole(turns);
  const bool prefers_held = !tiled || (traffic.is_backward() && !traffic.is_planar() &&
                                       tiled->cluster > kPortableCluster);
  if (held && prefers_held) return held;
  // For rows, they are up to 40% slower than a split even from memory, unless pieces are small.
  const bool splits = tiled && tiled->cluster > kPortableCluster && !traffic.is_planar() &&
                      turns == 1 && forced.split != 0 &&
                      (traffic.is_backward() || tiled->shared_bytes > card.shared_bytes / 3);
  return splits ? std::nullopt : tiled;
}

ImagePass split_pass(const ImageTraffic& traffic, Step step, const Card& card,
                     const Forced& forced) {
  require(forced.split != 0, "these groups must be split");
  if (const auto pass = HeldCuts(traffic, card, forced).split(step)) return *pass;
  require((step == Step::map ? forced.held_map : forced.held) != 1,
          "this piece cannot be held in registers");
  return TiledCuts(traffic, card, forced).split(step);
}

}  // namespace foldnorm::plan
