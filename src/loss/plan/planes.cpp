// The figures beside the constants are from an H100.
#include "loss/plan/planes.h"

#include <algorithm>

#include "loss/plan/forced.h"

namespace foldnorm::plan {
namespace {

constexpr int kThreads = 128;
// Forward, a block takes up to this many sweeps, so that there are few sums to merge.
constexpr std::int64_t kMostSweeps = 4;
constexpr int kBlocksForSm = 8;

// Whether every plane starts where `pack` of its elements can be taken together.
template <class AnyVolume>
bool has_aligned_planes(const OverlapLoss& problem, const AnyVolume& volume, int size, int pack) {
  const auto& [sample, plane, position] = volume.strides;
  const std::int64_t apart = (problem.samples > 1 ? sample : 0) | (problem.classes > 1 ? plane : 0);
  return position == 1 && (reinterpret_cast<std::intptr_t>(volume.data) | apart * size) %
                                  std::min(size * pack, kPackBytes) ==
                              0;
}

bool can_stream(const OverlapLoss& problem, const Volume* gradient) {
  const LossTarget& target = problem.target;
  const DType dtype = problem.input.dtype;
  const int pack = pack_elements(dtype);
  const bool is_compiled = target.type == TargetType::uint8 || target.type == TargetType::float32 ||
                           target.type == static_cast<TargetType>(dtype);
  return problem.activation != Activation::softmax && !target.is_labels && is_compiled &&
         problem.positions % pack == 0 &&
         has_aligned_planes(problem, problem.input, size_of(dtype), pack) &&
         has_aligned_planes(problem, target, size_of(target.type), pack) &&
         (gradient == nullptr || (gradient->dtype == dtype &&
                                  has_aligned_planes(problem, *gradient, size_of(dtype), pack))) &&
         problem.samples * problem.classes < (1 << 30);
}

}  // namespace

std::optional<LossPlan> plan_planes(const OverlapLoss& problem, const Volume* gradient,
                                    const Card& card, const LossForced& forced) {
  if (forced.tiled == 1 || !can_stream(problem, gradient)) return std::nullopt;
  const int pack = pack_elements(problem.input.dtype);
  const std::int64_t planes = problem.samples * problem.classes;
  const std::int64_t packs = problem.positions / pack;
  const int threads = team_of(std::clamp<std::int64_t>(ceil_div(packs, kPlanePacks),
                                                       std::min<std::int64_t>(packs, 4),
                                                       forced.threads.value_or(kThreads)));
  const std::int64_t sweeps = ceil_div(packs, kPlanePacks * threads);
  const std::int64_t in_piece =
      gradient != nullptr
          ? 1
          : std::min(ceil_div(planes * sweeps, kBlocksForSm * card.sms), kMostSweeps);
  const std::int64_t pieces = ceil_div(sweeps, forced.sweeps.value_or(in_piece));
  const std::int64_t piece_width = round_up(ceil_div(packs, pieces), kWarp) * pack;
  const int teams = forced.teams.value_or(teams_in_block(threads, kThreads, planes));
  const Geometry geometry = {.packs = kPlanePacks,
                             .threads = threads,
                             .teams = teams,
                             .pieces = static_cast<int>(ceil_div(problem.positions, piece_width)),
                             .row_blocks = ceil_div(planes, teams)};
  check(geometry, kMaxLossThreads, card);
  return LossPlan{.planes = {{geometry, static_cast<int>(piece_width)}},
                  .overlaps_launches = card.overlaps_launches};
}

}  // namespace foldnorm::plan
