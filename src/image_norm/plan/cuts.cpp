// The figures are from an H100.
#include "image_norm/plan/cuts.h"

#include "image_norm/plan/forced.h"
#include "image_norm/plan/register_tiles.h"
#include "image_norm/plan/shared_tiles.h"
#include "image_norm/plan/streamed_tiles.h"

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
                                    const Card& card, const ImageForced& forced) {
  if (forced.split == 1 || joins_samples(traffic.problem)) return std::nullopt;
  const int turns = sums_parameters ? forced.turns.value_or(turns_for_gradients(traffic)) : 1;
  const RegisterTileCuts register_cuts(traffic, card, forced);
  const auto in_registers = turns == 1 ? register_cuts.whole() : std::nullopt;
  if (forced.register_tile == 1) return in_registers;
  const bool is_small_cluster =
      in_registers && (in_registers->cluster <= kPortableCluster ||
                       (traffic.is_planar() && in_registers->threads <= kRegisterPlaneThreads));
  const std::int64_t load = traffic.elements() / card.sms;
  const bool suits_registers =
      traffic.is_backward() ||
      (traffic.is_planar() ? load <= kLargeLoad
                           : load <= kSmallLoad || (in_registers && in_registers->cluster == 1));
  if ((is_small_cluster && suits_registers) ||
      (in_registers && register_cuts.runs_at_once(*in_registers)))
    return in_registers;
  // The largest clusters start so slowly that a second read from L2 is up to a fifth quicker.
  if (!is_small_cluster && turns == 1 && forced.split != 0 && stays_in_cache(traffic, card) &&
      (in_registers || register_cuts.split(Step::fold))) {
    return std::nullopt;
  }
  const auto in_shared = SharedTileCuts(traffic, card, forced).whole(turns);
  const bool prefers_registers = !in_shared || (traffic.is_backward() && !traffic.is_planar() &&
                                                in_shared->cluster > kPortableCluster);
  if (in_registers && prefers_registers) return in_registers;
  // For rows, they are up to 40% slower than a split even from memory, unless pieces are small.
  const bool splits = in_shared && in_shared->cluster > kPortableCluster && !traffic.is_planar() &&
                      turns == 1 && forced.split != 0 &&
                      (traffic.is_backward() || in_shared->shared_bytes > card.shared_bytes / 3);
  return splits ? std::nullopt : in_shared;
}

ImagePass split_pass(const ImageTraffic& traffic, Step step, const Card& card,
                     const ImageForced& forced) {
  require(forced.split != 0, "these groups must be split");
  if (traffic.kept.data != nullptr) return StreamedTileCuts(traffic, card, forced).split(step);
  if (const auto pass = RegisterTileCuts(traffic, card, forced).split(step)) return *pass;
  require((step == Step::map ? forced.register_map : forced.register_tile) != 1,
          "this piece cannot be held in registers");
  return SharedTileCuts(traffic, card, forced).split(step);
}

}  // namespace foldnorm::plan
