// The backward pass's plan. The figures beside the constants are from an H100.
#include <algorithm>
#include <bit>

#include "plan/cuts.h"

namespace foldnorm::plan {
namespace {

// Summing parameter gradients by columns reads x and dy again, from L2. Up to this size that is
// quicker than partial sums and a second kernel, which cost about 4 µs.
constexpr std::int64_t kMostBytesByColumns = 8 << 20;
// And up to this many rows for each thread that sums a column.
constexpr std::int64_t kMostRowsInThread = 16;

// Both limits double for few rows, whose partial sums would be a large share of the bytes.
constexpr int leeway_by_columns(std::int64_t rows) { return rows <= 320 ? 2 : 1; }

// Of a row that is cut only so that more multiprocessors have work.
constexpr std::int64_t kLeastPieceColumns = 2048;

std::span<const Variant> staged_variants(const RowTraffic& traffic) {
  return traffic.ragged() ? std::span<const Variant>(kRaggedBackward) : kStagedBackward;
}

int floor_power_of_two(std::int64_t value, int least, int most) {
  return static_cast<int>(
      std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(value, least, most))));
}

// Threads across the row in a block that sums columns. Four rows for each thread are best, if that
// makes at least 32 blocks and no more than one for each multiprocessor.
int column_lanes(std::int64_t rows, std::int64_t row_packs, int threads, const Card& card,
                 const Forced& forced) {
  const int most = threads & -threads;
  const std::int64_t fewest = 2 * ceil_div(row_packs, card.multiprocessors) - 1;
  const int lanes = forced.lanes.value_or(
      floor_power_of_two(std::max(std::min(4 * threads / rows, row_packs / 32), fewest), 2, most));
  require(std::has_single_bit(static_cast<unsigned>(lanes)) && lanes <= most,
          "lanes are a power of two that divides the block");
  return lanes;
}

void plan_gradient_sum(const RowTraffic& traffic, const Geometry& geometry, const Card& card,
                       RowNormPlan& plan) {
  if (traffic.gradients == 0 || geometry.row_blocks == 1) return;
  plan.gradients_bytes =
      traffic.gradients * geometry.row_blocks * partial_pitch(traffic.width) * sizeof(float);
  // A block for each multiprocessor, and eight loads in flight for each thread.
  plan.sum_lanes = floor_power_of_two(
      traffic.gradients * ceil_div(traffic.width, 4) / card.multiprocessors, 2, kWarp);
  const std::int64_t depth = round_up(ceil_div(geometry.row_blocks, 8), kWarp / plan.sum_lanes);
  plan.sum_depth = static_cast<int>(std::min<std::int64_t>(depth, 512 / plan.sum_lanes));
}

// One kernel for everything, if the operands allow it.
std::optional<RowNormPlan> plan_direct(const RowNormBackward& args, const RowTraffic& traffic,
                                       const Card& card, const Forced& forced) {
  if (forced.needs_staging() || !traffic.uniform() || args.grad_input.data == nullptr ||
      args.grad_residual.data != nullptr || !starts_aligned(as_row(args.weight)) ||
      (args.weight.data != nullptr && args.weight.dtype != direct_parameters(args))) {
    return std::nullopt;
  }
  const std::int64_t packs = traffic.row_packs();
  const std::int64_t pieces =
      std::max<std::int64_t>(spreading_pieces(args.rows, packs, card), ceil_div(packs, 1024));
  if (pieces > card.max_cluster && !forced.packs) return std::nullopt;
  const Cut cut = with_forced(
      cut_into(packs, static_cast<int>(pieces), packs <= pieces * 512 ? 2 : 4), packs, forced);
  // A large block gives the column sums more threads, once there are rows for them.
  const int block_threads = args.rows > 512 && cut.packs <= 2 && packs < 512 ? 512 : 256;
  const int teams =
      forced.teams.value_or(teams_in_block(cut.threads, block_threads, block_threads));
  RowNormPlan plan = {.pass =
                          direct_pass(args.rows, packs, kDirectBackward, cut, teams, true, card)};
  if (traffic.gradients == 0) return plan;

  const Geometry& geometry = plan.pass.geometry;
  const int threads = geometry.block_threads();
  const int lanes = column_lanes(args.rows, packs, threads, card, forced);
  if (args.rows * lanes > kMostRowsInThread * leeway_by_columns(args.rows) * threads &&
      forced.columns != 1)
    return std::nullopt;
  plan.column_blocks = {static_cast<int>(round_up(ceil_div(packs, lanes), geometry.pieces)), lanes};
  const int layers = threads / std::max(lanes, kWarp);
  plan.pass.shared_bytes =
      std::max(plan.pass.shared_bytes, layers * 2 * lanes * traffic.pack() * 4);
  return plan;
}

RowPass plan_staged(const RowTraffic& traffic, const Card& card, const Forced& forced) {
  const auto variants = staged_variants(traffic);
  // The room for partial gradients may allow fewer blocks along the rows than there are rows.
  const std::int64_t row_blocks = std::min(traffic.rows, most_row_blocks(traffic));
  int least_pieces = spreading_pieces(row_blocks, traffic.width / 8, card);
  if (row_blocks < traffic.rows) {
    least_pieces = static_cast<int>(std::clamp<std::int64_t>(
        std::min(card.multiprocessors / row_blocks, traffic.width / kLeastPieceColumns),
        least_pieces, card.max_cluster));
  }
  Cut cut = staged_cut(traffic, variants, least_pieces, card);
  if (cut.join == Join::split) cut = relay_cut(traffic, variants, card).value_or(cut);
  cut = with_forced(cut, traffic.row_packs(), forced);
  // One full block on each multiprocessor leaves the fewest partial gradients. Short rows have few
  // anyway, and end sooner in small blocks; so do split rows, whose blocks come in waves.
  const std::int64_t blocks = ceil_div(traffic.row_packs(), cut.packs * cut.threads);
  const int most_threads = most_staged_threads(traffic, variants, cut, card);
  const bool small_blocks =
      cut.join == Join::split || (cut.join == Join::cluster && cut.threads <= 64);
  const int threads = small_blocks ? std::min(128, most_threads) : most_threads;
  return staged_pass(
      traffic, variants, cut,
      {.teams = teams_in_block(cut.threads, threads,
                               ceil_div(traffic.rows * blocks, card.multiprocessors)),
       .stages = 2,
       // The last rows are the likeliest to be in L2 still, from whatever wrote grad_output.
       .reversed = true,
       // One or two lanes to a row would fetch parts of sectors; whole warps do not.
       .general = cut.threads <= 2 && traffic.dense()},
      card, forced);
}

// Parameter gradients alone need no fold, so each warp takes its own columns.
RowPass plan_columns(const RowTraffic& traffic, const Card& card, const Forced& forced) {
  const int packs = traffic.ragged() ? 17 : 16 / traffic.pack();
  const int lanes = team_of(std::min<std::int64_t>(ceil_div(traffic.row_packs(), packs), kWarp));
  return staged_pass(traffic, staged_variants(traffic), {packs, lanes, Join::split},
                     {teams_in_block(lanes, 128, traffic.rows), 2}, card, forced);
}

}  // namespace

RowNormPlan make_plan(const RowNormBackward& args, const Card& card, const Forced& forced) {
  RowTraffic traffic = {args.rows,
                        args.width,
                        {args.input, args.grad_output, args.grad_sum},
                        {args.grad_input, args.grad_residual},
                        parameter_gradients(args)};
  RowNormPlan plan = {.overlaps_launches = card.overlaps_launches};
  if (wants_input_gradient(args) && args.rows > 0) {
    const bool small = args.rows * args.width * size_of(args.input.dtype) <=
                       kMostBytesByColumns * leeway_by_columns(args.rows);
    if (forced.columns.value_or(small ? 1 : 0) != 0) {
      if (const auto direct = plan_direct(args, traffic, card, forced)) return *direct;
    }
    plan.pass = plan_staged(traffic, card, forced);
    size_statistics_workspace(args.rows, plan);
  } else {
    traffic = {args.rows, args.width, {args.input, args.grad_output}, {}, traffic.gradients};
    plan.pass = plan_columns(traffic, card, forced);
  }
  plan_gradient_sum(traffic, plan.pass.geometry, card, plan);
  return plan;
}

}  // namespace foldnorm::plan
