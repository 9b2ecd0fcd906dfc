#include "plan/row_norm.h"

#include <algorithm>
#include <bit>

#include "ops/row_norm.h"
#include "plan/row_pass.h"

namespace foldnorm::plan {
namespace {

constexpr std::int64_t kInvariantWidth = 8192;

Cut cut_into(std::int64_t row_packs, int pieces, int most_packs) {
  const std::int64_t piece_packs = ceil_div(row_packs, pieces);
  const int threads = team_of(ceil_div(piece_packs, most_packs));
  return {static_cast<int>(ceil_div(piece_packs, threads)), threads};
}

Cut with_forced(Cut cut, std::int64_t row_packs, const Forced& forced) {
  if (forced.packs) cut = {*forced.packs, team_of(ceil_div(row_packs, *forced.packs))};
  if (forced.threads) cut = {cut.packs, *forced.threads};
  if (forced.split) cut.split = *forced.split != 0;
  return cut;
}

bool suits_direct(const ConstVector& parameter, DType input) {
  return parameter.data == nullptr ||
         (starts_aligned(as_row(parameter)) &&
          (parameter.dtype == input || parameter.dtype == DType::float32));
}

Cut first_cut(const RowTraffic& traffic, int elements, int most_threads, const Card& card) {
  const int packs = elements / traffic.pack();
  most_threads =
      std::min(most_threads, (card.shared_bytes - 16384) /
                                 (elements * (traffic.input_bytes() + 5)) / kWarp * kWarp);
  const std::int64_t pieces = ceil_div(traffic.row_packs(), packs * most_threads);
  if (pieces <= card.max_cluster)
    return cut_into(traffic.row_packs(), static_cast<int>(pieces), packs);
  return {traffic.ragged() ? 22 : 16 / traffic.pack(), 128, true};
}

void size_split_workspace(std::int64_t rows, RowNormPlan& plan) {
  if (!plan.rows || !plan.rows->geometry.split()) return;
  const Geometry& geometry = plan.rows->geometry;
  plan.totals_bytes = rows * kStatisticBytes;
  plan.partials_bytes = plan.totals_bytes * geometry.pieces * geometry.team_warps();
}

void plan_gradient_sum(const RowTraffic& traffic, const Geometry& geometry, const Card& card,
                       RowNormPlan& plan) {
  if (traffic.gradients == 0 || geometry.row_blocks == 1) return;
  plan.gradients_bytes =
      traffic.gradients * geometry.row_blocks * partial_pitch(traffic.width) * sizeof(float);
  const auto quads = static_cast<std::uint64_t>(traffic.gradients * ceil_div(traffic.width, 4));
  plan.sum_lanes = static_cast<int>(
      std::clamp<std::uint64_t>(std::bit_floor(quads / card.multiprocessors), 2, kWarp));
  const int in_warp = kWarp / plan.sum_lanes;
  plan.sum_depth = static_cast<int>(std::min<std::int64_t>(
      round_up(ceil_div(geometry.row_blocks, 8), in_warp), 512 / plan.sum_lanes));
}

int column_lanes(const RowTraffic& traffic, const Card& card, const Forced& forced) {
  const auto spread = std::bit_floor(static_cast<std::uint64_t>(
      traffic.width / (traffic.ragged() ? 14 : traffic.pack()) / (card.multiprocessors / 2 + 1)));
  const int lanes =
      forced.lanes.value_or(static_cast<int>(std::clamp<std::uint64_t>(spread, 2, kWarp)));
  require(std::has_single_bit(static_cast<unsigned>(lanes)), "lanes are a power of two");
  return lanes;
}

}  // namespace

RowNormPlan make_plan(const RowNormForward& args, const Card& card, const Forced& forced) {
  const RowTraffic traffic = {
      args.rows, args.width, {args.input, args.residual}, {args.output, args.sum}};
  const bool direct = traffic.uniform() && suits_direct(args.weight, args.input.dtype) &&
                      suits_direct(args.bias, args.input.dtype) &&
                      (args.weight.data == nullptr || args.bias.data == nullptr ||
                       args.weight.dtype == args.bias.dtype) &&
                      forced.staged != 1 && forced.general != 1;
  Cut cut = args.width <= kInvariantWidth
                ? cut_into(traffic.row_packs(), 1, traffic.ragged() ? 22 : 4)
                : first_cut(traffic, traffic.ragged() ? 22 : 4 * traffic.pack(), direct ? 512 : 384,
                            card);
  cut = with_forced(cut, traffic.row_packs(), forced);
  const int teams = teams_in_block(cut.threads, 128, args.rows);
  RowNormPlan plan = {.overlaps_launches = card.overlaps_launches};
  if (direct && !cut.split) {
    plan.rows = direct_pass(
        traffic, kDirectForward, cut, forced.teams.value_or(teams),
        forced.preloads.value_or(cut.packs < 2 || (cut.packs == 2 && cut.threads > 256) ||
                                 (args.rows * args.width < (1 << 20) && cut.threads <= 256)) != 0,
        card);
  } else {
    plan.rows = staged_pass(
        traffic, traffic.ragged() ? std::span<const Variant>(kRaggedForward) : kStagedForward, cut,
        {teams, 3, 1, cut.split}, card, forced);
  }
  size_split_workspace(args.rows, plan);
  return plan;
}

RowNormPlan make_plan(const RowNormBackward& args, const Card& card, const Forced& forced) {
  const RowTraffic all = {args.rows,
                          args.width,
                          {args.input, args.grad_output, args.grad_sum},
                          {args.grad_input, args.grad_residual},
                          parameter_gradients(args)};
  RowNormPlan plan = {.overlaps_launches = card.overlaps_launches};
  const bool small = args.rows * args.width <= (1 << 21);
  const bool for_input = wants_input_gradient(args) && args.rows > 0;
  const bool by_columns =
      all.gradients > 0 && (!for_input || forced.columns.value_or(small ? 1 : 0) != 0);
  if (for_input) {
    RowTraffic traffic = all;
    if (by_columns) traffic.gradients = 0;
    const Cut cut = with_forced(
        first_cut(traffic, traffic.ragged() ? 22 : 16, traffic.ragged() ? 384 : 512, card),
        traffic.row_packs(), forced);
    const bool direct = traffic.uniform() && suits_direct(args.weight, args.input.dtype) &&
                        args.grad_residual.data == nullptr && traffic.gradients == 0 &&
                        !cut.split && forced.staged != 1 && forced.general != 1;
    if (direct) {
      plan.rows =
          direct_pass(traffic, kDirectBackward, cut,
                      forced.teams.value_or(teams_in_block(cut.threads, 256, 1 << 20)), true, card);
      if (by_columns) {
        const Geometry& geometry = plan.rows->geometry;
        const int lanes = column_lanes(all, card, forced);
        plan.column_blocks = {
            static_cast<int>(round_up(ceil_div(all.row_packs(), lanes), geometry.pieces)), lanes};
        plan.rows->shared_bytes = std::max(
            plan.rows->shared_bytes, geometry.block_threads() / kWarp * 2 * lanes * all.pack() * 4);
        return plan;
      }
    } else {
      plan.rows = staged_pass(
          traffic, traffic.ragged() ? std::span<const Variant>(kRaggedBackward) : kStagedBackward,
          cut, {teams_in_block(cut.threads, 256, args.rows), 3, 1, true}, card, forced);
      plan_gradient_sum(traffic, plan.rows->geometry, card, plan);
    }
    size_split_workspace(args.rows, plan);
  }
  if (by_columns) {
    const RowTraffic traffic = {
        args.rows, args.width, {args.input, args.grad_output}, {}, all.gradients};
    const Cut cut = {traffic.ragged() ? 14 : 1, column_lanes(all, card, forced), true};
    Forced own;
    own.general = forced.general;
    if (small && args.rows <= 4096) own.row_blocks = 1;
    plan.columns = staged_pass(
        traffic, traffic.ragged() ? std::span<const Variant>(kRaggedBackward) : kStagedBackward,
        cut, {teams_in_block(cut.threads, 256, args.rows), 4, 1, false}, card, own);
    plan_gradient_sum(traffic, plan.columns->geometry, card, plan);
  }
  return plan;
}

std::string describe(const RowNormPlan& plan) {
  const auto words = [](const RowPass& pass) {
    if (!pass.staged)
      return "direct " + describe(pass.geometry) + (pass.preloads ? " preloads=1" : " preloads=0");
    const char* kind = pass.pack == 1         ? "staged-ragged "
                       : pass.staging.general ? "staged-general "
                                              : "staged ";
    return kind + describe(pass.geometry) + " stages=" + std::to_string(pass.staging.stages) +
           (pass.reversed ? " reversed=1" : " reversed=0");
  };
  std::string text = plan.rows ? words(*plan.rows) : "no rows";
  if (plan.column_blocks.count > 0)
    text += "; column blocks lanes=" + std::to_string(plan.column_blocks.lanes);
  if (plan.columns) text += "; columns " + words(*plan.columns);
  return text;
}

}  // namespace foldnorm::plan
