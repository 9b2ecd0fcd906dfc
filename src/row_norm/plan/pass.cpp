#include "row_norm/plan/pass.h"

#include <algorithm>
#include <bit>

#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

constexpr int kReservedSharedBytes = 1024;      // what CUDA keeps for each resident block
constexpr int kSpareSharedBytes = 20 << 10;     // for the fold, and the padding of stretches
constexpr std::int64_t kMostRowBlocks = 65535;  // a grid's height

template <class Predicate>
bool all_operands(const RowTraffic& traffic, Predicate holds) {
  const auto fits = [&](const ConstRows& rows) { return rows.data == nullptr || holds(rows); };
  return std::ranges::all_of(traffic.inputs, fits) &&
         std::ranges::all_of(traffic.outputs, fits,
                             [](const Rows& rows) { return as_const(rows); });
}

RowPass start_pass(std::int64_t rows, std::int64_t row_packs, std::span<const Variant> variants,
                   int holds, Cut cut, int teams, bool preloads, const Card& card) {
  const auto variant = std::ranges::find_if(variants, [&](Variant v) {
    return v.holds >= holds && v.preloads == preloads && v.serves(cut.team(row_packs)) &&
           v.max_threads >= std::int64_t{cut.threads} * teams;
  });
  require(variant != variants.end(), "no kernel holds that many packs in that many threads");
  const auto pieces = static_cast<int>(ceil_div(row_packs, cut.packs * cut.threads));
  const Geometry geometry = {.packs = cut.packs,
                             .threads = cut.threads,
                             .teams = teams,
                             .pieces = pieces,
                             .cluster = cut.join == Join::cluster ? pieces : 1,
                             .row_blocks = std::max<std::int64_t>(ceil_div(rows, teams), 1),
                             .reduces_in_grid = cut.join == Join::grid};
  check(geometry, variant->max_threads, card);
  return {.variant = static_cast<int>(variant - variants.begin()),
          .geometry = geometry,
          .preloads = preloads,
          .overlaps = card.overlaps_launches && !geometry.reduces_in_grid};
}

void choose_stretches(const RowTraffic& traffic, const Geometry& geometry, Staging& staging) {
  const int lanes = std::min(geometry.threads, kWarp);
  const bool flat = geometry.pieces == 1 && traffic.dense();
  staging.movers = flat ? kWarp : lanes;
  staging.mover_bits = std::countr_zero(static_cast<unsigned>(staging.movers));
  staging.stretch_rows = staging.movers / lanes;
}

// Whether the operand goes on for a pack after the end of each row but the last.
bool is_followed_by_a_pack(const ConstRows& rows) {
  const std::int64_t least = pack_elements(rows.dtype);
  return rows.stride >= least && (rows.group_rows == 0 || rows.group_stride >= least);
}

// Lays out one stage and returns the bytes of the buffer that outputs leave through.
int lay_out_stage(const RowTraffic& traffic, int holds, RowPass& pass) {
  const Geometry& geometry = pass.geometry;
  Staging& staging = pass.staging;
  const int stretches = geometry.block_threads() / staging.movers;
  // A stretch may start anywhere in a pack, and the last thread reads all that its kernel holds.
  const int elements =
      staging.movers * geometry.packs * pass.pack + (traffic.ragged() ? holds - geometry.packs : 0);
  const auto pitch_of = [&](DType dtype) {
    return round_up(elements * size_of(dtype), kPackBytes) + kPackBytes;
  };
  for (int i = 0; i < kPipelinedInputs; ++i) {
    if (traffic.inputs[i].data == nullptr) continue;
    const int pitch =
        staging.general ? pitch_of(traffic.inputs[i].dtype) : geometry.block_threads() * kPackBytes;
    staging.inputs[i] = {staging.stage_bytes, pitch, is_followed_by_a_pack(traffic.inputs[i])};
    staging.stage_bytes += pitch * (staging.general ? stretches : geometry.packs);
  }
  for (const Rows& output : traffic.outputs) {
    if (!staging.general || output.data == nullptr || writes_straight(output, pass.pack)) continue;
    staging.output.pitch = std::max(staging.output.pitch, pitch_of(output.dtype));
  }
  return stretches * staging.output.pitch;
}

void set_stages(const RowTraffic& traffic, int stages, int output_bytes, RowPass& pass) {
  const Geometry& geometry = pass.geometry;
  Staging& staging = pass.staging;
  staging.stages = stages;
  staging.output.offset = stages * staging.stage_bytes;
  // At the end the same memory takes a float for each column of each layer of teams.
  const int layers = geometry.teams / std::max(1, kWarp / geometry.threads);
  const int layer_bytes = round_up(geometry.threads * geometry.packs * pass.pack * 4, kPackBytes);
  const int summing_bytes = traffic.gradients > 0 ? layers * layer_bytes : 0;
  staging.fold_offset = std::max(staging.output.offset + output_bytes, summing_bytes);
  pass.shared_bytes = staging.fold_offset + geometry.fold_bytes();
}

int blocks_by_shared_memory(const RowPass& pass, const Card& card) {
  return (card.shared_bytes + kReservedSharedBytes) /
         (round_up(pass.shared_bytes, 128) + kReservedSharedBytes);
}

}  // namespace

bool RowTraffic::has_one_dtype() const {
  return all_operands(*this, [&](const auto& operand) { return operand.dtype == inputs[0].dtype; });
}

bool RowTraffic::uniform() const {
  return !ragged() && has_one_dtype() &&
         all_operands(*this, [](const auto& operand) { return starts_aligned(operand); });
}

bool RowTraffic::dense() const {
  return all_operands(*this, [&](const auto& operand) {
    return operand.stride == width && operand.group_rows == 0;
  });
}

int RowTraffic::input_bytes() const {
  int bytes = 0;
  for (const ConstRows& input : inputs) bytes += input.data == nullptr ? 0 : size_of(input.dtype);
  return bytes;
}

int RowTraffic::output_bytes() const {
  int bytes = 0;
  for (const Rows& output : outputs)
    bytes = std::max(bytes, output.data == nullptr ? 0 : size_of(output.dtype));
  return bytes;
}

RowPass register_pass(std::int64_t rows, std::int64_t row_packs, std::span<const Variant> variants,
                      Cut cut, int teams, bool preloads, const Card& card) {
  RowPass pass = start_pass(rows, row_packs, variants, cut.packs, cut, teams, preloads, card);
  require(pass.geometry.cluster == pass.geometry.pieces, "the register skeleton holds whole rows");
  pass.shared_bytes = pass.geometry.fold_bytes();
  return pass;
}

RowPass scalar_pass(const RowTraffic& traffic, Cut cut, int teams, const Card& card) {
  const int variant = cut.threads == kFewLanes ? 0 : 1;
  RowPass pass = register_pass(traffic.rows, traffic.width, {&kScalarVariants[variant], 1}, cut,
                               teams, true, card);
  pass.variant = variant;
  pass.pack = 1;
  return pass;
}

int most_pipelined_threads(const RowTraffic& traffic, Variant variant, const Card& card) {
  const int bytes = variant.holds * (2 * traffic.input_bytes() + traffic.output_bytes());
  return std::min(variant.max_threads,
                  (card.shared_bytes - kSpareSharedBytes) / bytes / kWarp * kWarp);
}

int most_pipelined_threads(const RowTraffic& traffic, Cut cut, const Card& card) {
  const auto variants = traffic.pipelined_variants();
  const auto variant = std::ranges::find_if(variants, [&](Variant v) {
    return v.holds >= cut.packs * traffic.pack() && v.serves(cut.team(traffic.row_packs()));
  });
  return variant == variants.end() ? cut.threads : most_pipelined_threads(traffic, *variant, card);
}

std::int64_t most_row_blocks(const RowTraffic& traffic) {
  if (traffic.gradients == 0) return std::max<std::int64_t>(1, traffic.rows);
  const std::int64_t bytes = std::max<std::int64_t>(
      traffic.rows * traffic.width * size_of(traffic.inputs[0].dtype) / 2, 2 << 20);
  return std::max<std::int64_t>(1, bytes / (partial_pitch(traffic.width) * 4 * traffic.gradients));
}

bool fits_in_block(const RowTraffic& traffic, const Card& card) {
  return traffic.width * (traffic.input_bytes() + traffic.output_bytes()) + kSpareSharedBytes <=
         card.shared_bytes;
}

void size_statistics_workspace(std::int64_t rows, RowNormPlan& plan) {
  const Geometry& geometry = plan.pass.geometry;
  if (geometry.reduces_in_grid) plan.partials_bytes = rows * geometry.pieces * kStatisticBytes;
  if (!geometry.split()) return;
  plan.totals_bytes = rows * kStatisticBytes;
  plan.partials_bytes = plan.totals_bytes * geometry.pieces * geometry.team_warps();
}

RowPass pipelined_pass(const RowTraffic& traffic, Cut cut, PipelineChoices choices,
                       const Card& card, const RowForced& forced) {
  const auto variants = traffic.pipelined_variants();
  RowPass pass = start_pass(traffic.rows, traffic.row_packs(), variants, cut.packs * traffic.pack(),
                            cut, forced.teams.value_or(choices.teams), true, card);
  Geometry& geometry = pass.geometry;
  pass.skeleton = Skeleton::pipelined;
  pass.pack = traffic.pack();
  pass.reversed = forced.reversed.value_or(choices.reversed ? 1 : 0) != 0;
  pass.staging.general = !traffic.uniform() || !traffic.kernels.has_aligned_staging ||
                         forced.general.value_or(choices.general ? 1 : 0) != 0;
  choose_stretches(traffic, geometry, pass.staging);
  const int output_bytes = lay_out_stage(traffic, variants[pass.variant].holds, pass);

  // Two stages come before resident blocks, and resident blocks before further stages.
  const int blocks_by_registers = variants[pass.variant].max_threads / geometry.block_threads();
  for (int stages = forced.stages.value_or(choices.stages);; --stages) {
    require(stages > 0, "the row does not fit in shared memory");
    set_stages(traffic, stages, output_bytes, pass);
    const int wanted = stages > 2 && !forced.stages ? blocks_by_registers : 1;
    if (blocks_by_shared_memory(pass, card) >= wanted) break;
  }
  const std::int64_t resident = std::int64_t{card.resident_clusters[geometry.cluster]} *
                                std::min(blocks_by_registers, blocks_by_shared_memory(pass, card));

  const std::int64_t groups = geometry.row_blocks;
  const std::int64_t across = geometry.pieces / geometry.cluster;
  const std::int64_t wave = std::max<std::int64_t>(1, resident / across);
  const std::int64_t waves =
      std::max<std::int64_t>(forced.waves.value_or(1), ceil_div(groups, wave * kMostTurns));
  geometry.row_blocks = std::min(
      {groups, kMostRowBlocks,
       forced.row_blocks ? *forced.row_blocks : std::min(wave * waves, most_row_blocks(traffic))});
  if (geometry.reduces_in_grid) {
    require(across <= resident, "the pieces of a row cannot all run at once");
    geometry.row_blocks = std::min(geometry.row_blocks, wave);
  }
  const std::int64_t turns = ceil_div(groups, geometry.row_blocks);
  if (turns < pass.staging.stages) set_stages(traffic, static_cast<int>(turns), output_bytes, pass);
  return pass;
}

std::string describe(const RowNormPlan& plan) {
  const RowPass& pass = plan.pass;
  const std::string geometry = describe(pass.geometry);
  if (pass.skeleton == Skeleton::widening) return "widening " + geometry;
  if (pass.skeleton == Skeleton::unaligned) return "unaligned " + geometry;
  if (pass.skeleton == Skeleton::cooperative)
    return "cooperative " + geometry + " ahead=" + std::to_string(pass.packs_ahead);
  if (pass.skeleton == Skeleton::pipelined) {
    const char* general = pass.pack == 1 ? "pipelined-ragged " : "pipelined-general ";
    return (pass.staging.general ? general : "pipelined ") + geometry +
           " stages=" + std::to_string(pass.staging.stages) +
           (pass.reversed ? " reversed=1" : " reversed=0");
  }
  std::string text = (pass.skeleton == Skeleton::full ? "full " : "register ") + geometry +
                     (pass.pack == 1 ? " scalar=1" : "") +
                     (pass.preloads ? " preloads=1" : " preloads=0");
  if (plan.column_blocks.count > 0)
    text += "; column blocks lanes=" + std::to_string(plan.column_blocks.lanes) +
            " down=" + std::to_string(plan.column_blocks.down);
  return text;
}

}  // namespace foldnorm::plan
