#include "row_norm/plan/cuts.h"

#include <algorithm>

#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

// A lane alone on a row would use half of each 32-byte sector that it touches.
constexpr int kLanesForSectors = 2;
// Whole-pack rows reach the memory's rate with this many columns on each SM.
constexpr double kEnoughColumns = 8192;
// The shortest rows are better off with more lanes each, whose accesses are longer.
constexpr double kEnoughShortColumns = 6144;
// Ragged rows are bound by latency instead: a turn takes as long as this many elements more.
constexpr double kTurnOverhead = 30;
// A grid reduction's turn takes 3.5 µs. To beat reading twice, an SM must move this much in it.
constexpr std::int64_t kLeastGridReductionBytes = 44 << 10;

// The shortest run from `elements` up whose lanes do not meet in a bank of shared memory.
int run_without_conflicts(int elements, DType dtype) {
  return elements * size_of(dtype) % 8 == 0 ? elements + 1 : elements;
}

Cut ragged_cut(const RowTraffic& traffic, int pieces, int holds) {
  const DType dtype = traffic.inputs[0].dtype;
  const int longest = run_without_conflicts(holds, dtype) > holds ? holds - 1 : holds;
  const Cut cut = cut_into(traffic.width, pieces, longest);
  // A warp of full runs skips the tests of its elements.
  return {cut.threads > kWarp ? longest : run_without_conflicts(cut.packs, dtype), cut.threads};
}

Cut cut_for(Variant variant, const RowTraffic& traffic, std::int64_t pieces) {
  if (traffic.ragged()) return ragged_cut(traffic, static_cast<int>(pieces), variant.holds);
  return cut_into(traffic.row_packs(), static_cast<int>(pieces), variant.holds / traffic.pack());
}

}  // namespace

Cut split_cut(const RowTraffic& traffic) {
  if (!traffic.ragged()) return {16 / traffic.pack(), 128, Join::split};
  return {size_of(traffic.inputs[0].dtype) == 2 ? 22 : 21, 128, Join::split};
}

Cut cut_into(std::int64_t row_packs, int pieces, int most_packs) {
  const std::int64_t piece_packs = ceil_div(row_packs, pieces);
  const int threads =
      team_of(std::max<std::int64_t>(ceil_div(piece_packs, most_packs), pieces > 1 ? kWarp : 1));
  return {static_cast<int>(ceil_div(piece_packs, threads)), threads};
}

Cut register_cut(std::int64_t row_packs, DType dtype) {
  // Within a warp, two packs a thread are quickest if they leave few lanes idle. Short rows can
  // spare more, since fewer lanes would take parts of sectors.
  Cut best = cut_into(row_packs, 1, 2);
  const int least_sixteenths = best.threads > 8                               ? 14
                               : best.threads <= 4 && dtype == DType::float32 ? 10
                                                                              : 13;
  if (best.threads <= kWarp && 16 * row_packs >= least_sixteenths * best.packs * best.threads)
    return best;
  // Otherwise the fewest instructions win. A thread's own overhead is about one pack's.
  const auto cost = [](Cut cut) { return cut.threads * (cut.packs + 1); };
  for (const int packs : {3, 4}) {
    const Cut cut = cut_into(row_packs, 1, packs);
    if (cut.threads >= kLanesForSectors && cost(cut) <= cost(best)) best = cut;
  }
  return best;
}

std::optional<Cut> scalar_cut(std::int64_t width, int most_threads, const Card& card) {
  if (width <= kScalarElements * kFewLanes)
    return Cut{static_cast<int>(ceil_div(width, kFewLanes)), kFewLanes};
  const std::int64_t pieces = ceil_div(width, kScalarElements * most_threads);
  if (pieces > card.max_cluster) return std::nullopt;
  const std::int64_t piece = ceil_div(width, pieces);
  const auto threads = static_cast<int>(round_up(ceil_div(piece, kScalarElements), kWarp));
  return Cut{static_cast<int>(ceil_div(piece, threads)), threads};
}

int spreading_pieces(std::int64_t rows, std::int64_t row_packs, const Card& card) {
  // A block with fewer packs gains less than the cluster's exchange costs.
  constexpr std::int64_t kLeastPiecePacks = 512;
  int pieces = 1;
  while (2 * pieces <= card.max_cluster && 2 * pieces * rows <= card.sms &&
         row_packs >= 2 * pieces * kLeastPiecePacks) {
    pieces *= 2;
  }
  return pieces;
}

Cut pipelined_cut(const RowTraffic& traffic, int least_pieces, const Card& card) {
  Cut best = split_cut(traffic);
  double best_score = 0;
  for (const Variant& variant : traffic.pipelined_variants()) {
    const int most_threads = most_pipelined_threads(traffic, variant, card);
    if (most_threads < kWarp) continue;
    const std::int64_t fewest =
        std::max<std::int64_t>(least_pieces, ceil_div(traffic.width, variant.holds * most_threads));
    // A few more pieces than the fewest can fill the SMs better.
    for (std::int64_t pieces = fewest;
         pieces <= std::min<std::int64_t>(2 * fewest, card.max_cluster); ++pieces) {
      const Cut cut = cut_for(variant, traffic, pieces);
      const std::int64_t blocks = ceil_div(traffic.row_packs(), cut.packs * cut.threads);
      if (cut.threads > most_threads || !variant.serves(cut.team(traffic.row_packs()))) continue;

      const std::int64_t resident_rows =
          std::int64_t{card.resident_clusters[blocks]} * (most_threads / cut.threads);
      const double columns = static_cast<double>(resident_rows * traffic.width) / card.sms;
      double score =
          traffic.ragged()
              ? columns / (variant.holds + kTurnOverhead)
              : std::min(columns, traffic.row_packs() <= 16 ? kEnoughShortColumns : kEnoughColumns);
      // A cluster costs a few percent, and more with each warp whose statistic all others merge.
      if (blocks > 1)
        score *= 0.96 - 0.0005 * static_cast<double>(blocks * ceil_div(cut.threads, kWarp));
      if (score > best_score) {
        best = cut;
        best_score = score;
      }
    }
  }
  return best;
}

std::optional<Cut> grid_reduction_cut(const RowTraffic& traffic, const Card& card) {
  // A split row's second read is cheap while L2 holds the whole problem.
  if (!card.runs_grid_at_once || traffic.width <= kMostWidthWithoutGridReduction ||
      traffic.rows * traffic.width * traffic.input_bytes() <= card.cache_bytes / 2) {
    return std::nullopt;
  }
  std::optional<Cut> best;
  std::int64_t most_rows =
      ceil_div(kLeastGridReductionBytes * card.sms,
               traffic.width * (traffic.input_bytes() + traffic.output_bytes()));
  for (const Variant& variant : traffic.pipelined_variants()) {
    const int most_threads = most_pipelined_threads(traffic, variant, card);
    if (most_threads < kWarp || variant.team != Team::any) continue;
    const std::int64_t fewest_pieces = ceil_div(traffic.width, variant.holds * most_threads);
    const std::int64_t groups = std::min(card.sms / fewest_pieces, most_row_blocks(traffic));
    if (groups == 0) continue;
    const Cut cut = cut_for(variant, traffic, card.sms / groups);
    const std::int64_t rows_at_once = groups * (most_threads / cut.threads);
    if (rows_at_once >= most_rows &&
        (traffic.gradients == 0 || traffic.rows <= rows_at_once * kMostTurns)) {
      best = {cut.packs, cut.threads, Join::grid};
      most_rows = rows_at_once;
    }
  }
  return best;
}

Cut with_forced(Cut cut, std::int64_t row_packs, const RowForced& forced) {
  if (forced.packs) cut = {*forced.packs, team_of(ceil_div(row_packs, *forced.packs))};
  if (forced.threads) cut = {cut.packs, *forced.threads};
  if (forced.split) cut.join = *forced.split != 0 ? Join::split : Join::cluster;
  if (forced.grid_reduction == 1) cut.join = Join::grid;
  return cut;
}

}  // namespace foldnorm::plan
