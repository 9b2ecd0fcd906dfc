// The figures beside the constants are from an H200.
#include "row_norm/plan/conditioned.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/plan/largest_divisor.h"
#include "row_norm/plan/cuts.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Twice as many are up to a sixth slower forward, and 6% backward.
constexpr int kForwardThreads = 128;
constexpr int kBackwardThreads = 256;
// A block's first loads and its last sums take as long as that many turns.
constexpr int kTurnsOfStart = 3;
constexpr int kStages = 2;            // one is a sixth slower, and three are no quicker
constexpr int kSpareBytes = 4 << 10;  // of an SM's shared memory, for its blocks' folds
// A rotation's turns share its setup but lengthen the last wave, so the best count grows as the
// root of an SM's elements over these. Eight are no quicker than four, and 16 a tenth slower.
constexpr double kElementsOfOneTurn = 3 << 10;
constexpr double kMostRotationTurns = 7;

using Operands = std::initializer_list<ConstVolume>;

// The widest access that the problem's operands and these others allow.
int pack_for(const ConditionedNorm& problem, DType normalized, Operands others,
             const RowForced& forced) {
  const auto allows = [&](int pack) {
    const auto is_aligned = [&](const ConstVolume& each) {
      const int size = size_of(each.dtype);
      const std::int64_t strides = each.strides[0] | each.strides[1] | each.strides[2];
      return (reinterpret_cast<std::intptr_t>(each.data) | strides * size) %
                 std::min(pack * size, kPackBytes) ==
             0;
    };
    const Operands own = {problem.input, problem.weight, problem.bias, problem.scale,
                          problem.shift, problem.gate,   problem.cos,  problem.sin};
    return problem.width % pack == 0 &&
           problem.rotated % (problem.interleaved ? pack : 2 * pack) == 0 &&
           std::ranges::all_of(own, is_aligned) && std::ranges::all_of(others, is_aligned);
  };
  if (forced.scalar == 1) return 1;
  // Two accesses side by side would each write half of every sector.
  if (normalized != DType::float32 && allows(8)) return 8;
  return allows(4) ? 4 : 1;
}

// What a block of a pass needs, whatever its rows' cut.
struct BlockNeeds {
  bool is_backward;
  int holds;         // packs for each thread
  int set_sums = 0;  // for each column
  ConditionedStaging staging = {};
  int warp_bytes = 0;  // of shared memory
  int most_threads = 0;

  [[nodiscard]] int entry_bytes() const { return set_sums > 2 ? 16 : 8; }
};

template <class Args>
BlockNeeds needs_of(const Args& args, int pack, const Card& card, const RowForced& forced) {
  constexpr bool kIsBackward = std::is_same_v<Args, ConditionedNormBackward>;
  BlockNeeds needs = {kIsBackward, kIsBackward ? backward_packs(pack)
                                               : forward_packs(pack, args.problem.conditioning)};
  ConditionedStaging& staging = needs.staging;
  staging.count = kIsBackward ? forced.stages.value_or(kStages) : 1;
  staging.stage_bytes = kIsBackward ? kWarp * sizeof(RowScale) : 0;
  with_steps(args, [&]<class Steps>(Steps) {
    needs.set_sums = kIsBackward ? Steps::kSetSums : 0;
    for_each_staged<Steps>(args, [&](int index, const ConstVolume& operand) {
      if (pack == 1 || !is_there(operand)) return;
      staging.operands[index] = static_cast<int>(staging.stage_bytes);
      staging.stage_bytes += kWarp * needs.holds * pack * size_of(operand.dtype);
    });
  });
  staging.warp_bytes = staging.count * staging.stage_bytes;
  staging.last_stage = staging.warp_bytes - staging.stage_bytes;
  const int table_bytes = kIsBackward ? kWarp * set_sums_entries(pack) * needs.entry_bytes() : 1;
  needs.warp_bytes = std::max(static_cast<int>(staging.warp_bytes), table_bytes);
  needs.most_threads = std::min(most_conditioned_threads(needs.set_sums),
                                (card.shared_bytes - kSpareBytes) / needs.warp_bytes * kWarp);
  require(needs.most_threads > 0, "the stages do not fit in shared memory");
  return needs;
}

ConditionedPlan cut_rows(const ConditionedNorm& problem, int pack, const BlockNeeds& needs,
                         const Card& card, const RowForced& forced) {
  const bool rotates = problem.conditioning == Conditioning::rotation;
  const int holds = needs.holds;
  const int most_threads = needs.most_threads;
  const bool is_paired = rotates && (pack == 1 || !problem.interleaved);
  const int together = is_paired ? 2 : 1;
  const int most_packs = std::min(forced.packs.value_or(holds), holds) / together;
  require(most_packs > 0, "a thread needs two packs to rotate them");
  const std::int64_t items = ceil_div(problem.width / pack, together);
  const auto pieces =
      static_cast<int>(ceil_div(items, most_packs * forced.threads.value_or(most_threads)));
  require(!rotates || pieces == 1, "a row that rotates is held by one team");
  Cut cut = cut_into(items, pieces, most_packs);
  // A lane alone on a row would use half of each sector that it touches.
  if (cut.threads == 1 && cut.packs > 1) cut = {ceil_div(cut.packs, 2), 2};

  const std::int64_t in_set = problem.rows[1] * problem.rows[2];
  const std::int64_t all = problem.rows[0] * in_set;
  // Each block leaves sums of all its columns, so wide teams with several take the largest blocks.
  const int threads =
      needs.set_sums > 1 && cut.threads > kWarp
          ? most_threads
          : std::min(needs.is_backward ? kBackwardThreads : kForwardThreads, most_threads);
  const std::int64_t for_block =
      std::min(needs.is_backward ? in_set : all, ceil_div(all, card.sms));
  ConditionedPlan plan = {
      .pack = pack,
      .geometry = {.packs = cut.packs * together,
                   .threads = cut.threads,
                   .teams = forced.teams.value_or(teams_in_block(cut.threads, threads, for_block)),
                   .pieces = static_cast<int>(ceil_div(items, cut.packs * cut.threads))},
      .rows = {.by_inner = Divisor(problem.rows[2]),
               .by_set = Divisor(in_set),
               .inner = static_cast<unsigned>(problem.rows[2]),
               .in_set = static_cast<unsigned>(in_set),
               .all = static_cast<unsigned>(all),
               .packs = cut.packs * together,
               .is_paired = is_paired,
               .inverse_width = inverse_of(problem.width),
               .staging = needs.staging},
      .overlaps_launches = card.overlaps_launches};
  plan.geometry.row_blocks = ceil_div(all, plan.geometry.teams);
  const int start = round_up(plan.geometry.fold_bytes(), kAllBanks);
  plan.rows.staging.start = start;
  plan.shared_bytes = start + plan.geometry.block_threads() / kWarp * needs.warp_bytes;
  if (plan.geometry.pieces > 1)
    plan.statistics_bytes = all * plan.geometry.pieces * kStatisticBytes;
  check(plan.geometry, most_threads, card);
  return plan;
}

// The fewest blocks for each set that come within a twentieth of the shortest time.
std::int64_t blocks_for_set(std::int64_t sets, std::int64_t turns, std::int64_t resident) {
  const auto time = [&](std::int64_t blocks) {
    return ceil_div(sets * blocks, resident) * (ceil_div(turns, blocks) + kTurnsOfStart);
  };
  const std::int64_t least = ceil_div(turns, kMostTurns);
  std::int64_t best = least;
  const std::int64_t least_waves = ceil_div(sets * least, resident);
  for (std::int64_t waves = least_waves; waves < least_waves + 4; ++waves) {
    const std::int64_t blocks = std::clamp(waves * resident / sets, least, turns);
    if (20 * time(blocks) < 19 * time(best)) best = blocks;
  }
  return ceil_div(turns, ceil_div(turns, best));
}

struct Turns {
  int count = 1;
  int index = 0;  // along which a team moves
};

// Rows rotate alike along an index that the weight and the tables lack, such as the heads'.
Turns turns_of_rotation(const ConditionedNorm& problem, const Card& card, const RowForced& forced) {
  const std::int64_t elements = problem.rows[0] * problem.rows[1] * problem.rows[2] * problem.width;
  const double suited = std::sqrt(static_cast<double>(elements) / (kElementsOfOneTurn * card.sms));
  const int most = forced.turns.value_or(static_cast<int>(std::min(suited, kMostRotationTurns)));
  Turns best;
  for (const int index : {2, 1, 0}) {
    if ((problem.weight.strides[index] | problem.cos.strides[index] | problem.sin.strides[index]) !=
        0)
      continue;
    const int count = largest_divisor(static_cast<int>(problem.rows[index]), most);
    if (count > best.count) best = {count, index};
  }
  return best;
}

}  // namespace

ConditionedPlan make_plan(const ConditionedNormForward& args, const Card& card,
                          const RowForced& forced) {
  const DType normalized = is_there(args.sum) ? args.sum.dtype : args.problem.input.dtype;
  const int pack = pack_for(args.problem, normalized,
                            {args.residual, as_const(args.output), as_const(args.sum)}, forced);
  const Turns turns = args.problem.conditioning == Conditioning::rotation
                          ? turns_of_rotation(args.problem, card, forced)
                          : Turns{};
  ConditionedNorm first_turn = args.problem;
  first_turn.rows[turns.index] /= turns.count;
  ConditionedPlan plan =
      cut_rows(first_turn, pack, needs_of(args, pack, card, forced), card, forced);
  plan.rows.turns = turns.count;
  plan.rows.step[turns.index] = static_cast<unsigned>(first_turn.rows[turns.index]);
  return plan;
}

ConditionedPlan make_plan(const ConditionedNormBackward& args, const Card& card,
                          const RowForced& forced) {
  const ConditionedNorm& problem = args.problem;
  const auto if_streamed = [](const Volume& each) {
    return varies_in_set(each) ? as_const(each) : ConstVolume{};
  };
  const int pack = pack_for(
      problem, problem.input.dtype,
      {args.branch, args.grad_output, args.grad_sum, as_const(args.grad_input),
       as_const(args.grad_residual), if_streamed(args.grad_scale), if_streamed(args.grad_shift),
       problem.conditioning == Conditioning::modulation ? if_streamed(args.grad_gate)
                                                        : as_const(args.grad_gate)},
      forced);
  const BlockNeeds needs = needs_of(args, pack, card, forced);
  const int most_threads = needs.most_threads;
  ConditionedPlan plan = cut_rows(problem, pack, needs, card, forced);
  Geometry& geometry = plan.geometry;

  const std::int64_t sets = problem.rows[0];
  const std::int64_t turns = ceil_div<std::int64_t>(plan.rows.in_set, geometry.teams);
  const std::int64_t resident = std::max<std::int64_t>(
      card.sms * (most_threads / geometry.block_threads()) / geometry.pieces, 1);
  const std::int64_t blocks = std::min<std::int64_t>(
      forced.row_blocks ? *forced.row_blocks : blocks_for_set(sets, turns, resident), turns);
  geometry.row_blocks = sets * blocks;
  check(geometry, most_threads, card);
  plan.rows.by_set = Divisor(blocks);
  plan.rows.set_blocks = static_cast<unsigned>(blocks);
  plan.rows.turns = static_cast<int>(ceil_div(turns, blocks));

  const bool of_each = wants_gradients_of_each_set(args);
  const bool of_all = wants_gradients_of_all_sets(args);
  if (!of_each && !of_all) return plan;
  plan.merge = {of_each ? merge_job(sets, problem.width, blocks, 1) : MergeJob{},
                of_all ? merge_job(1, problem.width, geometry.row_blocks, 1) : MergeJob{}};
  plan.partials_bytes = geometry.row_blocks * problem.width * needs.entry_bytes();
  return plan;
}

std::string describe(const ConditionedPlan& plan) {
  return "conditioned pack=" + std::to_string(plan.pack) + " " + describe(plan.geometry) +
         " turns=" + std::to_string(plan.rows.turns) +
         " stages=" + std::to_string(plan.rows.staging.count);
}

}  // namespace foldnorm::plan
