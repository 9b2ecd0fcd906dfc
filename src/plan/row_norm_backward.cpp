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
constexpr int kColumnThreads = 256;

std::span<const Variant> staged_variants(const RowTraffic& traffic) {
  return traffic.ragged() ? std::span<const Variant>(kRaggedBackward) : kStagedBackward;
}

int floor_power_of_two(std::int64_t value, int least, int most) {
  return static_cast<int>(
      std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(value, least, most))));
}

// Threads across the row in a block that sums columns: about four rows for each thread,
// and no more blocks than run at once.
int column_lanes(std::int64_t rows, std::int64_t row_packs, int threads, int most, const Card& card,
                 const Forced& forced) {
  const std::int64_t lanes = std::max(threads / std::clamp<std::int64_t>(rows / 4, 16, threads),
                                      row_packs / card.multiprocessors);
  const int chosen =
      forced.lanes.value_or(floor_power_of_two(std::max<std::int64_t>(lanes, 2), 1, most));
  require(std::has_single_bit(static_cast<unsigned>(chosen)) && chosen <= most,
          "lanes are a power of two that divides the block");
  return chosen;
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

// Partial gradients stay within half the input's size.
std::int64_t most_row_blocks(const RowTraffic& traffic) {
  if (traffic.gradients == 0) return std::max<std::int64_t>(1, traffic.rows);
  return std::max<std::int64_t>(
      1, traffic.rows * size_of(traffic.inputs[0].dtype) / (8 * traffic.gradients));
}

// One kernel for everything, if the operands allow it.
std::optional<RowNormPlan> plan_direct(const RowNormBackward& args, const RowTraffic& traffic,
                                       const Card& card, const Forced& forced) {
  if (forced.staged == 1 || forced.general == 1 || forced.split == 1 || !traffic.uniform() ||
      args.grad_input.data == nullptr || args.grad_residual.data != nullptr ||
      !starts_aligned(as_row(args.weight)) ||
      (args.weight.data != nullptr && args.weight.dtype != direct_parameters(args))) {
    return std::nullopt;
  }
  const std::int64_t packs = traffic.row_packs();
  const std::int64_t pieces = std::max<std::int64_t>(spreading_pieces(args.rows, packs, card),
                                                     ceil_div(packs, 4 * kColumnThreads));
  if (pieces > card.max_cluster && !forced.packs) return std::nullopt;
  const int most_packs =
      packs <= pieces * 2 * kColumnThreads && args.rows * pieces <= card.multiprocessors ? 2 : 4;
  const Cut cut =
      with_forced(packs <= 2 * kWarp ? cut_into(packs, 1, 2)
                                     : cut_into(packs, static_cast<int>(pieces), most_packs),
                  packs, forced);
  const int teams =
      forced.teams.value_or(teams_in_block(cut.threads, kColumnThreads, kColumnThreads));
  RowNormPlan plan = {.rows =
                          direct_pass(args.rows, packs, kDirectBackward, cut, teams, true, card)};
  if (traffic.gradients == 0) return plan;

  const Geometry& geometry = plan.rows->geometry;
  const int threads = geometry.block_threads();
  const int lanes = column_lanes(args.rows, packs, threads, threads & -threads, card, forced);
  if (args.rows * lanes > kMostRowsInThread * threads && forced.columns != 1) return std::nullopt;
  plan.column_blocks = {static_cast<int>(round_up(ceil_div(packs, lanes), geometry.pieces)), lanes};
  const int layers = threads / std::max(lanes, kWarp);
  plan.rows->shared_bytes =
      std::max(plan.rows->shared_bytes, layers * 2 * lanes * traffic.pack() * 4);
  return plan;
}

RowPass plan_staged(const RowTraffic& traffic, const Card& card, const Forced& forced) {
  const auto variants = staged_variants(traffic);
  const int least_pieces = spreading_pieces(traffic.rows, traffic.width / 8, card);
  const Cut cut =
      with_forced(staged_cut(traffic, variants, least_pieces, card), traffic.row_packs(), forced);
  // One full block on each multiprocessor leaves the fewest partial gradients. Split rows take
  // small blocks instead, so that one's start and end overlap another's work.
  const std::int64_t blocks = ceil_div(traffic.row_packs(), cut.packs * cut.threads);
  const int threads = cut.split ? cut.threads : most_staged_threads(traffic, variants, cut, card);
  const int teams =
      teams_in_block(cut.threads, threads, ceil_div(traffic.rows * blocks, card.multiprocessors));
  // The last rows are the likeliest to be in L2 still, from whatever wrote grad_output.
  return staged_pass(traffic, variants, cut, {teams, 2, most_row_blocks(traffic), true}, card,
                     forced);
}

RowPass plan_columns(const RowTraffic& traffic, bool small, const Card& card,
                     const Forced& forced) {
  const int packs = traffic.ragged() ? 17 : (small ? 8 : 16) / traffic.pack();
  const std::int64_t across = ceil_div(traffic.row_packs(), packs);
  const int lanes = small ? column_lanes(traffic.rows, across, kColumnThreads, kWarp, card, forced)
                          : team_of(std::min<std::int64_t>(across, kWarp));
  const int teams = teams_in_block(lanes, 128, traffic.rows);
  const bool one_block_high = small && traffic.rows <= kMostRowsInThread * teams;
  return staged_pass(traffic, staged_variants(traffic), {packs, lanes, true},
                     {teams, 4, one_block_high ? 1 : most_row_blocks(traffic)}, card,
                     {.general = forced.general});
}

}  // namespace

RowNormPlan make_plan(const RowNormBackward& args, const Card& card, const Forced& forced) {
  RowTraffic traffic = {args.rows,
                        args.width,
                        {args.input, args.grad_output, args.grad_sum},
                        {args.grad_input, args.grad_residual},
                        parameter_gradients(args)};
  const bool small = args.rows * args.width * size_of(args.input.dtype) <= kMostBytesByColumns;
  const bool for_input = wants_input_gradient(args) && args.rows > 0;
  if (for_input && forced.columns.value_or(small ? 1 : 0) != 0) {
    if (const auto plan = plan_direct(args, traffic, card, forced)) return *plan;
  }

  RowNormPlan plan = {.overlaps_launches = card.overlaps_launches};
  // With few rows, partial sums would either be as large as the input or leave the card idle.
  const bool few_rows = small && args.rows <= 256;
  if (traffic.gradients > 0 && (!for_input || forced.columns.value_or(few_rows ? 1 : 0) != 0)) {
    const RowTraffic summing = {
        args.rows, args.width, {args.input, args.grad_output}, {}, traffic.gradients};
    plan.columns = plan_columns(summing, small, card, forced);
    plan_gradient_sum(summing, plan.columns->geometry, card, plan);
    traffic.gradients = 0;
  }
  if (for_input) {
    plan.rows = plan_staged(traffic, card, forced);
    plan_gradient_sum(traffic, plan.rows->geometry, card, plan);
    size_split_workspace(args.rows, plan);
  }
  return plan;
}

}  // namespace foldnorm::plan
