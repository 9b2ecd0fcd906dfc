// The forward pass's plan. The figures beside the constants are from an H100.
#include <algorithm>

#include "row_norm/plan/cooperative.h"
#include "row_norm/plan/cuts.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Up to this width the cut depends only on the width and the dtypes, so a row has the same bits
// in any batch and at any address. Only the widening kernel's rows must be aligned for that.
constexpr std::int64_t kInvariantWidth = 8192;
// Shorter ragged rows are too much edge for the unaligned kernel. Staging suits float32 better.
constexpr std::int64_t least_unaligned_packs(DType dtype) {
  return dtype == DType::float32 ? 17 : 13;
}
constexpr int kLeastUnalignedLanes = 4;

bool dtypes_suit_registers(const RowNormForward& args) {
  return has_one_parameter_dtype(args) && args.output.dtype == args.input.dtype;
}

// For a register kernel and a wide row, or nothing if no cluster holds it.
std::optional<Cut> wide_cut(std::int64_t rows, std::int64_t row_packs, int packs, int most_threads,
                            const Card& card) {
  // Two full blocks share an SM: one loads while the other folds. A cluster waits until
  // all its blocks have a place, and smaller ones find it sooner.
  const std::int64_t fewest = ceil_div(row_packs, packs * most_threads);
  if (fewest > card.max_cluster) return std::nullopt;
  const std::int64_t pieces =
      fewest == 1 ? 1 : std::min<std::int64_t>(ceil_div(row_packs, packs * 256), card.max_cluster);
  return cut_into(row_packs,
                  std::max(static_cast<int>(pieces), spreading_pieces(rows, row_packs, card)),
                  packs);
}

// Twice the bytes in flight make up for a wide row's longer fold, once the card is full.
bool wants_eight_packs(const RowNormForward& args, std::int64_t row_packs, const Card& card) {
  return args.width > kInvariantWidth && row_packs > 4 * 256 &&
         args.rows * row_packs > std::int64_t{card.sms} * 4 * 1024;
}

bool suits_eight_unaligned(const RowNormForward& args, std::int64_t row_packs, const Card& card) {
  return wants_eight_packs(args, row_packs, card) && suits_lean_map(args);
}

// Eight packs in every thread: in one block, or in blocks as near to 256 threads as the width
// allows.
std::optional<Cut> full_eight_pack_cut(std::int64_t row_packs, const Card& card) {
  if (row_packs % (8 * kWarp) == 0 && row_packs <= 8 * 512) return cut_into(row_packs, 1, 8);
  // Larger clusters wait up to a tenth of their time for a place.
  for (const int most : {std::min(kPortableCluster, card.max_cluster), card.max_cluster}) {
    for (const int warps : {8, 7, 9, 6, 10, 5, 11, 12, 4, 13, 14, 15, 16}) {
      const int piece_packs = 8 * warps * kWarp;
      if (row_packs % piece_packs == 0 && row_packs / piece_packs <= most)
        return Cut{8, warps * kWarp};
    }
  }
  return std::nullopt;
}

// Small blocks end sooner, and few rows should reach many SMs.
int register_teams(std::int64_t rows, Cut cut, bool unaligned, const Card& card) {
  int threads = cut.packs > 2 ? 64 : 128;
  if (unaligned && cut.threads < kWarp) threads = 8 * kWarp;  // a warp for each alignment
  return teams_in_block(cut.threads, threads, ceil_div(rows, card.sms));
}

bool should_preload(const RowNormForward& args, Skeleton skeleton, Cut cut, const Card& card,
                    const RowForced& forced) {
  if (skeleton == Skeleton::unaligned || skeleton == Skeleton::widening) return false;
  if (forced.preloads) return *forced.preloads != 0;
  if (cut.packs <= 2) return true;
  if (cut.packs > 4 || cut.threads > 256 || is_fused(args.epilogue)) return false;
  // Which costs that kernel few registers.
  if (skeleton == Skeleton::full && cut.packs == 3 && cut.threads <= kWarp &&
      args.width <= kInvariantWidth)
    return true;
  // Preloading halves the resident warps, which only a problem of one wave can afford.
  const std::int64_t threads =
      args.rows * args.width / (cut.packs * pack_elements(args.input.dtype));
  return threads <= std::int64_t{card.sms} * 512;
}

bool suits_full(const RowNormForward& args, std::int64_t row_packs, Cut cut, const Card& card,
                const RowForced& forced) {
  cut = with_forced(cut, row_packs, forced);
  const bool preloads = should_preload(args, Skeleton::full, cut, card, forced);
  const auto is_exact = [&](Variant v) {
    return v.holds == cut.packs && v.preloads == preloads && v.serves(cut.team(row_packs));
  };
  const auto fits_32_bits = [](std::int64_t value) { return value >= 0 && value < (1 << 29); };
  return forced.full != 0 && row_packs % (cut.packs * cut.threads) == 0 &&
         std::ranges::any_of(kFullForward, is_exact) && has_usual_parameters(args) &&
         args.residual.data == nullptr && args.input.group_rows == 0 && fits_32_bits(args.rows) &&
         fits_32_bits(args.input.stride) && fits_32_bits(args.output.stride);
}

RowPass plan_pipelined(const RowTraffic& traffic, std::optional<Cut> fixed, const Card& card,
                       const RowForced& forced) {
  const int least_pieces = traffic.width <= kInvariantWidth
                               ? 1
                               : spreading_pieces(traffic.rows, traffic.width / 8, card);
  const Cut cut = with_forced(fixed ? *fixed : pipelined_cut(traffic, least_pieces, card),
                              traffic.row_packs(), forced);
  require(cut.join != Join::grid, "these rows cannot be reduces_in_grid in a forward pass");
  const int teams = teams_in_block(cut.threads, 128, ceil_div(traffic.rows, card.sms));
  return pipelined_pass(traffic, cut,
                        {.teams = teams, .stages = 2, .reversed = cut.join == Join::split}, card,
                        forced);
}

RowPass plan_register(const RowNormForward& args, Skeleton skeleton,
                      std::span<const Variant> variants, std::int64_t row_packs, Cut cut,
                      const Card& card, const RowForced& forced) {
  cut = with_forced(cut, row_packs, forced);
  const bool unaligned = skeleton == Skeleton::unaligned;
  const bool preloads = should_preload(args, skeleton, cut, card, forced);
  RowPass pass = register_pass(
      args.rows, row_packs, variants, cut,
      forced.teams.value_or(register_teams(args.rows, cut, unaligned, card)), preloads, card);
  const int holds = variants[pass.variant].holds;
  require(skeleton != Skeleton::full || holds == cut.packs, "no full kernel has that many packs");
  require(!unaligned || holds < kInStepPacks || suits_lean_map(args),
          "the largest unaligned kernel needs the usual operands");
  require(!unaligned || cut.threads >= kLeastUnalignedLanes,
          "too few lanes for the unaligned kernel");
  pass.skeleton = skeleton;
  pass.pack = pack_elements(skeleton == Skeleton::widening ? DType::float32 : args.input.dtype);
  return pass;
}

// For aligned packs of this dtype, or nothing if no cluster holds the row.
std::optional<Cut> aligned_cut(const RowNormForward& args, DType dtype, const Card& card) {
  const std::int64_t packs = args.width / pack_elements(dtype);
  return args.width <= kInvariantWidth ? register_cut(packs, dtype)
                                       : wide_cut(args.rows, packs, 4, 512, card);
}

std::optional<RowPass> plan_aligned(const RowNormForward& args, std::int64_t packs,
                                    const Card& card, const RowForced& forced) {
  const auto is_full = [&](const std::optional<Cut>& cut) {
    return cut && suits_full(args, packs, *cut, card, forced);
  };
  auto cut = wants_eight_packs(args, packs, card) ? full_eight_pack_cut(packs, card) : std::nullopt;
  if (!is_full(cut)) cut = aligned_cut(args, args.input.dtype, card);
  if (!cut) return std::nullopt;
  if (is_full(cut))
    return plan_register(args, Skeleton::full, kFullForward, packs, *cut, card, forced);
  // The unaligned kernel holds twice as much in a smaller cluster, and float32 costs it no shifts.
  if (cut->team(packs) == Team::cluster && args.input.dtype == DType::float32 &&
      args.residual.data == nullptr && suits_eight_unaligned(args, packs, card)) {
    return std::nullopt;
  }
  return plan_register(args, Skeleton::registers, kRegisterForward, packs, *cut, card, forced);
}

std::optional<RowPass> plan_unaligned(const RowNormForward& args, const Card& card,
                                      const RowForced& forced) {
  const int pack = pack_elements(args.input.dtype);
  const std::int64_t packs = unaligned_body(args.width, pack) / pack;
  if (args.residual.data != nullptr || packs < least_unaligned_packs(args.input.dtype)) {
    return std::nullopt;
  }
  std::optional<Cut> cut;
  if (packs <= 4 * kWarp) {
    cut = cut_into(packs, 1, 4);
  } else if (args.width <= kInvariantWidth) {
    cut = register_cut(packs, args.input.dtype);
  } else if (suits_eight_unaligned(args, packs, card)) {
    cut = wide_cut(args.rows, packs, kInStepPacks, kUnalignedForward.back().max_threads, card);
  } else {
    cut = wide_cut(args.rows, packs, 4, 512, card);
  }
  if (!cut) return std::nullopt;
  return plan_register(args, Skeleton::unaligned, kUnalignedForward, packs, *cut, card, forced);
}

// For a float32 residual beside 16-bit input.
std::optional<RowPass> plan_widening(const RowNormForward& args, const Card& card,
                                     const RowForced& forced) {
  const bool suits = args.residual.data != nullptr && args.input.dtype != DType::float32 &&
                     args.residual.dtype == DType::float32 && args.sum.dtype == DType::float32 &&
                     args.width % pack_elements(args.input.dtype) == 0;
  const std::array operands = {args.input,         args.residual,       as_const(args.output),
                               as_const(args.sum), as_row(args.weight), as_row(args.bias)};
  if (!suits || !std::ranges::all_of(operands, [](auto each) { return starts_aligned(each); }))
    return std::nullopt;
  const std::int64_t packs = args.width / pack_elements(DType::float32);
  const auto cut = aligned_cut(args, DType::float32, card);
  if (!cut) return std::nullopt;
  return plan_register(args, Skeleton::widening, kWideningForward, packs, *cut, card, forced);
}

// For ragged rows that would be pipelined. A thread issues as many instructions however few bytes
// it moves, so this is quicker only from 6 bytes for each element that it could hold.
std::optional<RowPass> plan_scalar(const RowTraffic& traffic, const Card& card,
                                   const RowForced& forced) {
  const std::optional<Cut> cut = scalar_cut(traffic.width, 512, card);
  if (!cut || !traffic.has_one_dtype() || forced.scalar == 0) return std::nullopt;
  const int bytes = 2 * traffic.input_bytes();
  const std::int64_t most_width = bytes > 8 ? 16384 : 2048;  // large teams wait long at their folds
  const std::int64_t held = std::int64_t{kScalarElements} * cut->threads *
                            ceil_div(traffic.width, cut->packs * cut->threads);
  if (forced.scalar != 1 && (traffic.width > most_width || traffic.width * bytes < 6 * held))
    return std::nullopt;
  return scalar_pass(traffic, *cut, teams_in_block(cut->threads, 128, traffic.rows), card);
}

RowTraffic traffic_of(const RowNormForward& args) {
  return {args.rows,
          args.width,
          {args.input, args.residual},
          {args.output, args.sum},
          forward_kernels(is_fused(args.epilogue))};
}

// These two give nothing for rows that must be pipelined.
std::optional<RowPass> plan_affine(const RowNormForward& args, const RowTraffic& traffic,
                                   const Card& card, const RowForced& forced) {
  const bool aligned = traffic.uniform() && has_aligned_parameters(args);
  if (!forced.needs_pipeline()) {
    std::optional<RowPass> pass = plan_widening(args, card, forced);
    if (aligned && forced.unaligned != 1)
      pass = plan_aligned(args, traffic.row_packs(), card, forced);
    if (!pass && (traffic.ragged() || args.width > kInvariantWidth))
      pass = plan_unaligned(args, card, forced);
    if ((!pass && traffic.ragged()) || forced.scalar == 1)
      pass = plan_scalar(traffic, card, forced);
    if (pass) return pass;
  }
  if (aligned && args.residual.data == nullptr &&
      (!forced.needs_pipeline() || forced.grid_reduction == 1)) {
    return plan_cooperative(args, card, forced);
  }
  return std::nullopt;
}

std::optional<RowPass> plan_fused(const RowNormForward& args, const RowTraffic& traffic,
                                  const Card& card, const RowForced& forced) {
  if (forced.needs_pipeline() || !traffic.uniform() || !has_aligned_parameters(args))
    return std::nullopt;
  const std::optional<Cut> cut = aligned_cut(args, args.input.dtype, card);
  if (!cut) return std::nullopt;
  return plan_register(args, Skeleton::registers, traffic.kernels.registers, traffic.row_packs(),
                       *cut, card, forced);
}

RowPass plan_rows(const RowNormForward& args, const Card& card, const RowForced& forced) {
  const RowTraffic traffic = traffic_of(args);
  if (dtypes_suit_registers(args)) {
    const auto plan = is_fused(args.epilogue) ? plan_fused : plan_affine;
    if (const auto pass = plan(args, traffic, card, forced)) return *pass;
  }
  // Whole packs keep the register kernel's cut, and so its bits, unless the card has too little
  // shared memory.
  const bool as_in_registers =
      args.width <= kInvariantWidth && !traffic.ragged() && fits_in_block(traffic, card);
  return plan_pipelined(traffic,
                        as_in_registers
                            ? std::optional(register_cut(traffic.row_packs(), args.input.dtype))
                            : std::nullopt,
                        card, forced);
}

}  // namespace

RowNormPlan make_plan(const RowNormForward& args, const Card& card, const RowForced& forced) {
  RowNormPlan plan = {.pass = plan_rows(args, card, forced),
                      .overlaps_launches = card.overlaps_launches};
  if (plan.pass.geometry.split() && args.residual.data != nullptr) {
    const RowTraffic traffic = traffic_of(after_fold(args));
    plan.map_of_sum = plan_pipelined(traffic, split_cut(traffic), card, {});
    plan.map_of_sum->reversed = plan.pass.reversed;
  }
  size_statistics_workspace(args.rows, plan);
  return plan;
}

}  // namespace foldnorm::plan
