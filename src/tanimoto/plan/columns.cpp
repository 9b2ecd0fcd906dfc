// The figures beside the constants are from an H100.
#include "tanimoto/plan/columns.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "tanimoto/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Rows for one thread. Fewer do not pay for its fold or its slopes, and more cost accuracy.
constexpr std::int64_t kFewRows = 8;
constexpr std::int64_t kManyRows = 256;
// Rows in a piece of a query's gradient, whose slopes wait in shared memory.
constexpr std::int64_t kMostSharedSlopes = 2048;
// Taking rows together needs a second kernel, and several times the partial sums.
constexpr std::int64_t kShortestTogether = 256;
constexpr std::int64_t kWidestTogether = 1 << 20;

template <class AnyVolume>
bool has_aligned_runs(const AnyVolume& volume) {
  const auto start = reinterpret_cast<std::intptr_t>(volume.data) / size_of(volume.dtype);
  return volume.data == nullptr ||
         (volume.strides[2] == 1 &&
          (start | volume.strides[0] | volume.strides[1]) % kColumnRun == 0);
}

// Whether holds(volume) for x, y and the gradients.
template <class Args, class Holds>
bool all_volumes(const Args& args, Holds holds) {
  if constexpr (requires { args.grad_x; }) {
    if (!holds(args.grad_x) || !holds(args.grad_y)) return false;
  }
  return holds(args.x) && holds(args.y);
}

template <class Args>
bool takes_runs(const Args& args) {
  return args.width % kColumnRun == 0 && all_volumes(args, [&](const auto& each) {
           const bool is_x = static_cast<const void*>(&each) == &args.x;
           return (is_x && each.strides[2] == 0) || has_aligned_runs(each);
         });
}

template <class Args>
int rows_together(const Args& args) {
  const int together = args.width % 2 == 0 ? 2 : kColumnRun;
  const bool helps =
      args.width % kColumnRun != 0 && args.width < kWidestTogether &&
      args.length >= kShortestTogether && args.length % together == 0 &&
      all_volumes(
          args,
          [&](const auto& each) {
            return each.data == nullptr || (each.strides[1] == args.width && each.strides[2] == 1);
          });
  return helps && takes_runs(with_rows_together(args, together)) ? together : 1;
}

// How finely the columns' length is shared out, for runs and for single columns.
struct Spread {
  int waves;  // how many times the threads should fill the card
  std::int64_t few_rows = kFewRows;
  bool sums = false;  // so that pieces need a second kernel
};

template <class Args>
ColumnPlan lay_out(const Args& given, Spread of_runs, Spread of_scalars, const Card& card,
                   const TanimotoForced& forced) {
  const int together = forced.scalar == 1 ? 1 : rows_together(given);
  const Args args = with_rows_together(given, together);
  ColumnPlan plan = {
      .grid = {.together = together, .width = together > 1 ? static_cast<int>(given.width) : 0},
      .run = takes_runs(args) && forced.scalar != 1 ? kColumnRun : 1,
      .overlaps_launches = card.overlaps_launches};
  ColumnGrid& grid = plan.grid;
  grid.runs_in_batch = args.width / plan.run;
  grid.runs = args.batches * grid.runs_in_batch;

  const std::int64_t length = std::max<std::int64_t>(args.length, 1);
  const Spread spread = plan.run > 1 ? of_runs : of_scalars;
  const std::int64_t filling = std::int64_t{card.sms} * 1024 * forced.waves.value_or(spread.waves);
  std::int64_t down = std::clamp(filling / grid.runs, ceil_div(length, kManyRows),
                                 ceil_div(length, spread.few_rows));
  // A warp reads along one row. If those are short, it goes on into the next ones.
  std::int64_t least_lanes = grid.runs_in_batch < 2 * kWarp ? grid.runs_in_batch : kWarp;
  // Narrow and deep blocks are a tenth quicker than pieces, if there are enough for the card.
  constexpr int kNarrow = kWarp / 2;
  if (spread.sums && plan.run > 1 && grid.runs_in_batch >= kNarrow && down >= kNarrow &&
      length <= kNarrow * kManyRows && 2 * grid.runs >= 3 * kNarrow * card.sms) {
    least_lanes = down = kNarrow;
  }
  std::int64_t depth = std::min(down, kMaxColumnThreads / least_lanes);
  // Rounding up would spill into another wave.
  if (spread.sums && least_lanes == kWarp) depth = std::bit_floor<std::uint64_t>(depth);
  plan.lanes = forced.lanes.value_or(
      static_cast<int>(kMaxColumnThreads / depth / least_lanes * least_lanes));
  plan.depth = forced.depth.value_or(
      static_cast<int>(std::clamp<std::int64_t>(kMaxColumnThreads / plan.lanes, 1, length)));
  require(plan.lanes * plan.depth <= kMaxColumnThreads, "too many threads for this kernel");

  const std::int64_t pieces =
      forced.pieces ? *forced.pieces
                    : std::max(down / plan.depth, ceil_div(length, plan.depth * kManyRows));
  grid.piece_length = round_up(ceil_div(length, pieces), plan.depth);
  grid.pieces = static_cast<int>(ceil_div(length, grid.piece_length));
  require(plan.blocks() <= std::numeric_limits<std::int32_t>::max(),
          "too many blocks for one grid");
  return plan;
}

}  // namespace

ColumnPlan make_plan(const QueryTanimotoBackward& args, const Card& card,
                     const TanimotoForced& forced) {
  ColumnTanimotoBackward columns = down_columns(args.problem);
  TanimotoForced own = forced;
  if (forced.scalar == 1 || !takes_runs(columns)) {  // each thread then takes four single columns
    columns.width = ceil_div(columns.width, kColumnRun);
    own.scalar = 1;
  }
  ColumnPlan plan = lay_out(columns, {2}, {4}, card, own);
  ColumnGrid& grid = plan.grid;
  if (plan.run == 1) grid.runs = grid.runs_in_batch = round_up(grid.runs, plan.lanes);
  if (grid.piece_length > kMostSharedSlopes) {
    grid.piece_length = kMostSharedSlopes / plan.depth * plan.depth;
    grid.pieces = static_cast<int>(ceil_div(columns.length, grid.piece_length));
    require(plan.blocks() <= std::numeric_limits<std::int32_t>::max(),
            "too many blocks for one grid");
  }
  if (plan.grid.pieces > 1)
    plan.partials_bytes = args.problem.width * plan.grid.pieces * kStatisticBytes;
  return plan;
}

ColumnPlan make_plan(const ColumnTanimotoForward& args, const Card& card,
                     const TanimotoForced& forced) {
  ColumnPlan plan = lay_out(args, {1, kFewRows, true}, {1, kFewRows, true}, card, forced);
  if (plan.grid.partials() > 1)
    plan.partials_bytes = args.batches * args.width * plan.grid.partials() * kStatisticBytes;
  return plan;
}

ColumnPlan make_plan(const ColumnTanimotoBackward& args, const Card& card,
                     const TanimotoForced& forced) {
  // Nothing is merged, and short walks are up to 15% quicker. Single 16-bit columns need longer
  // ones to pay for their slopes.
  return lay_out(args, {32}, {128, (args.y.dtype == DType::float32 ? 1 : 4) * kFewRows}, card,
                 forced);
}

std::string describe(const ColumnPlan& plan) {
  return "columns run=" + std::to_string(plan.run) +
         " together=" + std::to_string(plan.grid.together) +
         " lanes=" + std::to_string(plan.lanes) + " depth=" + std::to_string(plan.depth) +
         " pieces=" + std::to_string(plan.grid.pieces);
}

PairwisePlan make_plan(const PairwiseTanimoto& args, const Card& /*card*/,
                       const TanimotoForced& /*forced*/) {
  const PairwisePlan plan = {
      ceil_div(args.batches * args.rows * args.columns, kColumnRun * kMaxColumnThreads)};
  require(plan.blocks <= std::numeric_limits<std::int32_t>::max(), "too many blocks for one grid");
  return plan;
}

std::string describe(const PairwisePlan& plan) {
  return "pairwise blocks=" + std::to_string(plan.blocks);
}

}  // namespace foldnorm::plan
