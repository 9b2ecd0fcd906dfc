// The backward pass's plan. The figures beside the constants are from an H100.
#include <algorithm>
#include <bit>

#include "row_norm/plan/cuts.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Summing parameter gradients by columns reads x and dy again, from L2. Up to this size that is
// quicker than the pipelined kernel and its partial sums, which cost about 4 µs.
constexpr std::int64_t kMostBytesByColumns = 8 << 20;
// Up to this many rows for each thread that sums a column, one launch is best.
constexpr std::int64_t kMostRowsInThread = 16;

// Both limits double for few rows, whose partial sums would be a large share of the bytes.
constexpr std::int64_t kFewRows = 320;
constexpr int leeway_by_columns(std::int64_t rows) { return rows <= kFewRows ? 2 : 1; }

// Single elements start 5 µs sooner than pipelined ones, and are slower after this many for each
// SM.
constexpr std::int64_t kMostScalars = 40'000;

constexpr int kRegisterThreads = 256;

// Of a row that is cut only so that more SMs have work.
constexpr std::int64_t kLeastPieceColumns = 2048;

int floor_power_of_two(std::int64_t value, int least, int most) {
  return static_cast<int>(
      std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(value, least, most))));
}

// Threads across the row in a block that sums columns. Four rows for each thread are best, if that
// makes at least 32 blocks and leaves half of the card to the rows.
int column_lanes(std::int64_t rows, std::int64_t row_packs, int threads, const Card& card,
                 const RowForced& forced) {
  const int most = threads & -threads;
  const int most_blocks = threads > kRegisterThreads && rows > kFewRows ? card.sms / 2 : card.sms;
  const std::int64_t fewest = 2 * ceil_div(row_packs, std::max(most_blocks, 1)) - 1;
  const int lanes = forced.lanes.value_or(
      floor_power_of_two(std::max(std::min(4 * threads / rows, row_packs / 32), fewest), 2, most));
  require(std::has_single_bit(static_cast<unsigned>(lanes)) && lanes <= most,
          "lanes are a power of two that divides the block");
  return lanes;
}

void plan_gradient_sum(const RowTraffic& traffic, std::int64_t sets, const Card& card,
                       RowNormPlan& plan) {
  if (traffic.gradients == 0 || sets == 1) return;
  plan.gradient_sets = static_cast<int>(sets);
  plan.gradients_bytes = traffic.gradients * sets * partial_pitch(traffic.width) * sizeof(float);
  // A block for each SM, and eight loads in flight for each thread.
  plan.sum_lanes =
      floor_power_of_two(traffic.gradients * ceil_div(traffic.width, 4) / card.sms, 2, kWarp);
  const std::int64_t depth = round_up(ceil_div(sets, 8), kWarp / plan.sum_lanes);
  plan.sum_depth = static_cast<int>(std::min<std::int64_t>(depth, 512 / plan.sum_lanes));
}

bool suits_registers(const RowNormBackward& args) {
  return args.grad_input.data != nullptr && args.grad_residual.data == nullptr &&
         args.rows < (1 << 30) && has_one_parameter_dtype(args);
}

// Each thread takes `columns`. With `least_rows` for each, the rows are shared out over about one
// block for each SM.
RowNormPlan with_column_blocks(const RowPass& pass, const RowTraffic& traffic, int lanes,
                               int columns, std::optional<int> least_rows, const Card& card,
                               const RowForced& forced) {
  const int threads = pass.geometry.block_threads();
  const auto across = static_cast<int>(ceil_div(traffic.width, lanes * columns));
  std::int64_t down = 1;
  if (least_rows) {
    down =
        std::min({ceil_div<std::int64_t>(card.sms, across),
                  ceil_div(traffic.rows * lanes, *least_rows * threads), most_row_blocks(traffic)});
  }
  down = forced.row_blocks.value_or(down);
  RowNormPlan plan = {.pass = pass};
  plan.column_blocks = {static_cast<int>(round_up(across * down, pass.geometry.pieces)), lanes,
                        across, static_cast<int>(down), Divisor(across)};
  const int layers = threads / std::max(lanes, kWarp);
  plan.pass.shared_bytes = std::max(pass.shared_bytes, layers * 2 * lanes * columns * 4);
  plan_gradient_sum(traffic, down, card, plan);
  return plan;
}

std::optional<RowNormPlan> plan_packs(const RowTraffic& traffic, const Card& card,
                                      const RowForced& forced) {
  const std::int64_t rows = traffic.rows;
  const std::int64_t packs = traffic.row_packs();
  const std::int64_t bytes = rows * packs * kPackBytes;
  const std::span<const Variant> variants = traffic.kernels.registers;
  const Variant largest = variants.back();
  const std::int64_t pieces = std::max<std::int64_t>(
      spreading_pieces(rows, packs, card), ceil_div(packs, largest.holds * largest.max_threads));
  if ((pieces > card.max_cluster && !forced.packs) ||
      (bytes > kMostBytesByColumns * leeway_by_columns(rows) && forced.columns != 1))
    return std::nullopt;
  const Cut cut = with_forced(
      cut_into(packs, static_cast<int>(pieces), packs <= pieces * 512 ? 2 : largest.holds), packs,
      forced);
  const auto in_blocks_of = [&](int threads) {
    const int teams = forced.teams.value_or(teams_in_block(cut.threads, threads, threads));
    RowPass pass = register_pass(rows, packs, variants, cut, teams, true, card);
    pass.pack = traffic.pack();
    return pass;
  };
  // A large block gives the column sums more threads, once there are rows for them.
  RowPass pass = in_blocks_of(rows > 512 && cut.packs <= 2 && packs < 512 ? 2 * kRegisterThreads
                                                                          : kRegisterThreads);
  if (traffic.gradients == 0) return {{pass}};

  const int threads = pass.geometry.block_threads();
  const int lanes = column_lanes(rows, packs, threads, card, forced);
  if (rows * lanes <= kMostRowsInThread * leeway_by_columns(rows) * threads || forced.lanes)
    return with_column_blocks(pass, traffic, lanes, traffic.pack(), std::nullopt, card, forced);
  // Sharing the rows out needs the second kernel too, but starts 1 to 3 µs sooner than staging.
  const int wide_lanes = packs >= kWarp ? 16 : floor_power_of_two(packs + 1, 2, 4);
  return with_column_blocks(in_blocks_of(kRegisterThreads), traffic, wide_lanes, traffic.pack(), 4,
                            card, forced);
}

// The column blocks reach single elements by 32-bit offsets.
bool has_short_offsets(const RowTraffic& traffic) {
  return std::ranges::all_of(traffic.inputs, [&](const ConstRows& each) {
    return each.group_rows == 0 && traffic.rows * std::abs(each.stride) + traffic.width < (1 << 30);
  });
}

std::optional<RowNormPlan> plan_scalar(const RowTraffic& traffic, const Card& card,
                                       const RowForced& forced) {
  // Few rows need no second kernel, if a block has enough threads for them.
  const bool has_few_rows = traffic.rows <= kFewRows;
  const int threads = forced.threads.value_or(
      has_few_rows && traffic.rows > 64 && traffic.width <= 8192 ? 2 * kRegisterThreads
                                                                 : kRegisterThreads);
  const std::optional<Cut> cut = scalar_cut(traffic.width, threads, card);
  if (!cut || !traffic.has_one_dtype() || !has_short_offsets(traffic)) return std::nullopt;
  // Idle lanes cost instructions, where pipelined rows cost bytes.
  const std::int64_t elements = traffic.rows * traffic.width;
  const std::int64_t held = std::max(elements, traffic.rows * kScalarElements * cut->threads);
  const std::int64_t most = kMostScalars * card.sms;
  if (forced.scalar != 1 && (elements > most || held > elements + 3 * most / 8))
    return std::nullopt;
  const RowPass pass =
      scalar_pass(traffic, *cut, teams_in_block(cut->threads, threads, threads), card);
  if (traffic.gradients == 0) return {{pass}};
  return with_column_blocks(pass, traffic, kWarp, kScalarColumns,
                            has_few_rows ? std::nullopt : std::optional(5), card, forced);
}

std::optional<RowNormPlan> plan_register(const RowNormBackward& args, const RowTraffic& traffic,
                                         const Card& card, const RowForced& forced) {
  if (forced.needs_pipeline() || forced.columns == 0 || !suits_registers(args)) return std::nullopt;
  if (traffic.uniform() && has_aligned_parameters(args) && forced.scalar != 1)
    return plan_packs(traffic, card, forced);
  return is_fused(args.epilogue) ? std::nullopt : plan_scalar(traffic, card, forced);
}

RowPass plan_pipelined(const RowTraffic& traffic, const Card& card, const RowForced& forced) {
  // The room for partial gradients may allow fewer blocks along the rows than there are rows.
  const std::int64_t row_blocks = std::min(traffic.rows, most_row_blocks(traffic));
  int least_pieces = spreading_pieces(row_blocks, traffic.width / 8, card);
  if (row_blocks < traffic.rows) {
    least_pieces = static_cast<int>(std::clamp<std::int64_t>(
        std::min(card.sms / row_blocks, traffic.width / kLeastPieceColumns), least_pieces,
        card.max_cluster));
  }
  Cut cut = pipelined_cut(traffic, least_pieces, card);
  if (cut.join == Join::split) cut = grid_reduction_cut(traffic, card).value_or(cut);
  cut = with_forced(cut, traffic.row_packs(), forced);
  // One full block on each SM leaves the fewest partial gradients. Short rows have few
  // anyway, and end sooner in small blocks; so do split rows, whose blocks come in waves.
  const std::int64_t blocks = ceil_div(traffic.row_packs(), cut.packs * cut.threads);
  const int most_threads = most_pipelined_threads(traffic, cut, card);
  const bool small_blocks =
      cut.join == Join::split || (cut.join == Join::cluster && cut.threads <= 64);
  const int threads = small_blocks ? std::min(128, most_threads) : most_threads;
  return pipelined_pass(
      traffic, cut,
      {.teams = teams_in_block(cut.threads, threads, ceil_div(traffic.rows * blocks, card.sms)),
       .stages = 2,
       // The last rows are the likeliest to be in L2 still, from whatever wrote grad_output.
       .reversed = true,
       // One or two lanes to a row would fetch parts of sectors; whole warps do not.
       .general = cut.threads <= 2 && traffic.dense()},
      card, forced);
}

// Parameter gradients alone need no fold, so each warp takes its own columns.
RowPass plan_columns(const RowTraffic& traffic, const Card& card, const RowForced& forced) {
  const int packs = traffic.ragged() ? 17 : 16 / traffic.pack();
  const int lanes = team_of(std::min<std::int64_t>(ceil_div(traffic.row_packs(), packs), kWarp));
  return pipelined_pass(traffic, {packs, lanes, Join::split},
                        {teams_in_block(lanes, 128, traffic.rows), 2}, card, forced);
}

}  // namespace

RowNormPlan make_plan(const RowNormBackward& args, const Card& card, const RowForced& forced) {
  RowTraffic traffic = {args.rows,
                        args.width,
                        {args.input, args.grad_output, args.grad_sum},
                        {args.grad_input, args.grad_residual},
                        backward_kernels(is_fused(args.epilogue)),
                        parameter_gradients(args)};
  RowNormPlan plan = {.overlaps_launches = card.overlaps_launches};
  if (wants_input_gradient(args) && args.rows > 0) {
    if (const auto in_registers = plan_register(args, traffic, card, forced)) return *in_registers;
    plan.pass = plan_pipelined(traffic, card, forced);
    size_statistics_workspace(args.rows, plan);
  } else {
    traffic = {args.rows, args.width,      {args.input, args.grad_output},
               {},        traffic.kernels, traffic.gradients};
    plan.pass = plan_columns(traffic, card, forced);
  }
  plan_gradient_sum(traffic, plan.pass.geometry.row_blocks, card, plan);
  return plan;
}

}  // namespace foldnorm::plan
