// The figures beside the constants are from an H100.
#include "loss/plan/plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "loss/plan/forced.h"
#include "loss/plan/planes.h"

namespace foldnorm::plan {
namespace {

constexpr int kResidentThreads = 65536 / kLossRegisters;
// Four such blocks take turns at their barriers, which is a tenth quicker than two larger ones.
constexpr int kThreads = 128;
constexpr int kSmallSample = 2048;  // positions
// More additions to one float32 accumulator would cost accuracy.
constexpr int kMostAdditions = 256;
constexpr int kMostTilePositions = 4096;  // with one class, larger tiles are a tenth slower
// Of partial sums: what one block's threads have in flight at once.
constexpr std::size_t kMostBytesForOneBlock = std::size_t{4} * kMaxLossThreads * kStatisticBytes;
constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block

struct Choice {
  int threads;
  int rounds;
  int stages;
  bool spreads_banks = true;  // which takes more room
};

TiledOperand operand_of(const OverlapLoss& problem, const void* data, int size,
                        const Strides& strides, int depth) {
  return {data,  size,       problem.positions, strides[2],
          depth, strides[1], problem.samples,   strides[0]};
}

void lay_out(const OverlapLoss& problem, const Volume* gradient, Choice choice, LossPlan& plan) {
  LossTiling& tiling = plan.tiling;
  const LossVariant variant = plan.held;
  const LossTarget& target = problem.target;
  plan.threads = choice.threads;
  plan.rounds = choice.rounds;
  tiling.stages = choice.stages;
  tiling.tile_positions = choice.rounds * variant.positions * choice.threads / tiling.lanes;
  const auto tile = [&](const auto& volume, int size, int depth) {
    return lay_out_tile(operand_of(problem, volume.data, size, volume.strides, depth),
                        static_cast<int>(tiling.tile_positions),
                        choice.spreads_banks ? tiling.lanes : 1, choice.threads);
  };
  tiling.input = tile(problem.input, size_of(problem.input.dtype), problem.classes);
  tiling.target = tile(target, size_of(target.type), target.is_labels ? 1 : problem.classes);
  const int slots = variant.classes * tiling.lanes;
  plan.shared_bytes = choice.stages * tiling.stage_bytes();
  if (gradient != nullptr) {
    tiling.gradient = tile(*gradient, size_of(gradient->dtype), problem.classes);
    plan.shared_bytes += tiling.gradient.shared_bytes + (slots + 1) * kStatisticBytes;
  } else {  // the warps' sums reuse the stages
    plan.shared_bytes =
        std::max<int>(plan.shared_bytes, choice.threads / kWarp * slots * 3 * int{sizeof(float)});
  }
}

int resident_blocks(const LossPlan& plan, const Card& card) {
  return std::min(kResidentThreads / plan.threads, (card.shared_bytes + kReservedSharedBytes) /
                                                       (plan.shared_bytes + kReservedSharedBytes));
}

// Work on a tile's addresses costs as much as a round, so two large stages beat three smaller ones.
Choice first_choice(const OverlapLoss& problem, const Volume* gradient, const LossPlan& plan,
                    const Card& card) {
  const int lanes = plan.tiling.lanes;
  const LossTarget& target = problem.target;
  const int position_bytes = 2 * problem.classes * size_of(problem.input.dtype) +
                             2 * (target.is_labels ? 1 : problem.classes) * size_of(target.type) +
                             (gradient != nullptr ? problem.classes * size_of(gradient->dtype) : 0);
  // Small problems get small tiles, so that they reach every SM.
  const std::int64_t for_block = ceil_div(problem.samples * problem.positions, 4 * card.sms);
  const std::int64_t useful = std::min(problem.positions, for_block);
  // With many lanes to a position, only a larger block has tiles whose segments fill cache lines.
  // A block for each of many small samples spends most of its time in its last fold, and smaller
  // ones are up to a fifth quicker.
  const bool has_small_samples =
      problem.samples >= 4 * card.sms && problem.positions <= kSmallSample && lanes <= 4;
  const int most_threads = lanes >= 16         ? kMaxLossThreads
                           : has_small_samples ? kThreads / 2
                                               : kThreads;
  const int threads = static_cast<int>(std::clamp<std::int64_t>(
      round_up(ceil_div(useful, plan.held.positions) * lanes, kWarp), kWarp, most_threads));
  const int in_round = plan.held.positions * threads / lanes;
  const int room = card.shared_bytes / (kResidentThreads / threads);
  // Forward, a block needs several tiles, or it never computes while it loads.
  const std::int64_t most = gradient != nullptr ? useful : std::min(useful, 2 * for_block / 5);
  const std::int64_t rounds =
      std::min<std::int64_t>({most, room / position_bytes, kMostTilePositions}) / in_round;
  return {threads, static_cast<int>(std::max<std::int64_t>(rounds, 1)), 2};
}

// The fewest pieces that come within a tenth of the shortest time, counted in tiles.
int pieces_for(std::int64_t samples, std::int64_t tiles, std::int64_t least, std::int64_t slots) {
  constexpr int kCostOfBlock = 2;  // its first load's latency, and its last fold
  const auto time = [&](std::int64_t pieces) {
    return ceil_div(samples * pieces, slots) * (ceil_div(tiles, pieces) + kCostOfBlock);
  };
  std::int64_t best = least;
  const std::int64_t least_waves = ceil_div(samples * least, slots);
  for (std::int64_t waves = least_waves; waves < least_waves + 8; ++waves) {
    const std::int64_t pieces = std::clamp(waves * slots / samples, least, tiles);
    if (waves == least_waves || 10 * time(pieces) < 9 * time(best)) best = pieces;
  }
  return static_cast<int>(best);
}

LossPlan plan_tiles(const OverlapLoss& problem, const Volume* gradient, const Card& card,
                    const LossForced& forced) {
  LossPlan plan = {.overlaps_launches = card.overlaps_launches};
  LossTiling& tiling = plan.tiling;
  tiling.lanes = forced.lanes.value_or(
      std::bit_ceil<unsigned>(ceil_div(problem.classes, kLossVariants.back().classes)));
  require(tiling.lanes <= kWarp && std::has_single_bit<unsigned>(tiling.lanes),
          "a position's lanes are a power of two within a warp");
  const auto* variant = std::ranges::find_if(kLossVariants, [&](LossVariant each) {
    return each.classes * tiling.lanes >= problem.classes;
  });
  require(variant != kLossVariants.end(), "too few lanes for the classes");
  plan.variant = static_cast<int>(variant - kLossVariants.begin());
  plan.held = loss_variant(plan.variant, gradient == nullptr && problem.target.is_labels);

  Choice choice = first_choice(problem, gradient, plan, card);
  choice = {forced.block_threads.value_or(choice.threads), forced.rounds.value_or(choice.rounds),
            forced.stages.value_or(choice.stages)};
  require(choice.threads % kWarp == 0 && choice.threads <= kMaxLossThreads && choice.stages >= 2,
          "a loss needs up to eight whole warps, and two stages or more");
  lay_out(problem, gradient, choice, plan);
  while (!forced.rounds && choice.rounds > 1 &&
         resident_blocks(plan, card) < kResidentThreads / plan.threads) {
    --choice.rounds;
    lay_out(problem, gradient, choice, plan);
  }
  while (!forced.block_threads && plan.shared_bytes > card.shared_bytes && choice.spreads_banks) {
    choice.spreads_banks = choice.threads > kWarp;
    choice.threads = round_up(choice.threads / 2, kWarp);
    lay_out(problem, gradient, choice, plan);
  }
  require(plan.shared_bytes <= card.shared_bytes, "the tiles do not fit in shared memory");

  const std::int64_t tiles = ceil_div(problem.positions, tiling.tile_positions);
  const std::int64_t least =
      gradient != nullptr
          ? 1
          : ceil_div(tiles, std::max(1, kMostAdditions / (plan.rounds * plan.held.positions)));
  require(tiles <= std::numeric_limits<std::int32_t>::max() / 4, "too many tiles in a sample");
  tiling.tiles = static_cast<int>(tiles);
  const std::int64_t slots =
      std::int64_t{card.sms} * resident_blocks(plan, card) * forced.waves.value_or(1);
  tiling.pieces = forced.pieces ? std::min(*forced.pieces, tiling.tiles)
                                : pieces_for(problem.samples, tiles, least, slots);
  require(problem.samples * tiling.pieces <= std::numeric_limits<std::int32_t>::max(),
          "too many blocks for one grid");
  return plan;
}

}  // namespace

LossPlan make_plan(const OverlapLossForward& args, const Card& card, const LossForced& forced) {
  const OverlapLoss& problem = args.problem;
  const auto planes = plan_planes(problem, nullptr, card, forced);
  LossPlan plan = planes ? *planes : plan_tiles(problem, nullptr, card, forced);
  plan.partials_bytes = problem.samples * plan.pieces() * problem.classes * kStatisticBytes;
  if (OverlapMath::reduces(problem)) {
    const std::int64_t rows = OverlapMath::groups(problem) * problem.classes;
    require(rows <= std::numeric_limits<std::int32_t>::max() / 2, "too many losses to reduce");
    plan.merges_once = plan.partials_bytes <= kMostBytesForOneBlock && rows <= kMaxLossThreads;
    if (!plan.merges_once) plan.losses_bytes = rows * kStatisticBytes;
  }
  return plan;
}

LossPlan make_plan(const OverlapLossBackward& args, const Card& card, const LossForced& forced) {
  if (!args.by_target) {
    if (const auto planes = plan_planes(args.problem, &args.gradient, card, forced)) return *planes;
  }
  LossPlan plan = plan_tiles(args.problem, &args.gradient, card, forced);
  plan.tiling.reversed = forced.reversed.value_or(1) != 0;  // starts on what L2 still holds
  return plan;
}

std::string describe(const LossPlan& plan) {
  if (plan.planes) return "streamed-loss " + describe(plan.planes->geometry);
  const LossTiling& tiling = plan.tiling;
  return "tiled-loss classes=" + std::to_string(plan.held.classes) +
         " lanes=" + std::to_string(tiling.lanes) +
         " block_threads=" + std::to_string(plan.threads) +
         " rounds=" + std::to_string(plan.rounds) + " stages=" + std::to_string(tiling.stages) +
         " pieces=" + std::to_string(tiling.pieces) + (tiling.reversed ? " reversed=1" : "");
}

}  // namespace foldnorm::plan
