#include "plan/row_pass.h"

#include <algorithm>

namespace foldnorm::plan {
namespace {

constexpr int kReservedSharedBytes = 1024;      // what CUDA keeps for each resident block
constexpr std::int64_t kMostRowBlocks = 65535;  // a grid's height
// More additions into one float32 parameter gradient would cost accuracy.
constexpr std::int64_t kMostTurns = 1024;

template <class Predicate>
bool all_operands(const RowTraffic& traffic, Predicate holds) {
  const auto fits = [&](const ConstRows& rows) { return rows.data == nullptr || holds(rows); };
  return std::ranges::all_of(traffic.inputs, fits) &&
         std::ranges::all_of(traffic.outputs, fits, as_const);
}

RowPass start_pass(const RowTraffic& traffic, std::span<const Variant> variants, int holds, Cut cut,
                   int teams, const Card& card) {
  const auto variant = std::ranges::find_if(variants, [&](Variant v) { return v.holds >= holds; });
  require(variant != variants.end(), "no kernel holds that many packs");
  const auto pieces = static_cast<int>(ceil_div(traffic.row_packs(), cut.packs * cut.threads));
  const Geometry geometry = {
      .packs = cut.packs,
      .threads = cut.threads,
      .teams = teams,
      .pieces = pieces,
      .cluster = cut.split ? 1 : pieces,
      .row_blocks = std::max<std::int64_t>(ceil_div(traffic.rows, teams), 1)};
  check(geometry, variant->max_threads, card);
  return {.variant = static_cast<int>(variant - variants.begin()),
          .pack = traffic.pack(),
          .geometry = geometry};
}

// Lays out one stage and returns the bytes of the buffer that outputs leave through.
int lay_out_stage(const RowTraffic& traffic, RowPass& pass) {
  const Geometry& geometry = pass.geometry;
  Staging& staging = pass.staging;
  const int movers = staging.flat ? kWarp : std::min(geometry.threads, kWarp);
  const int stretches = geometry.block_threads() / movers;
  const int capacity = movers * geometry.packs * pass.pack;
  for (int i = 0; i < kStagedInputs; ++i) {
    staging.input_offset[i] = staging.stage_bytes;
    if (traffic.inputs[i].data == nullptr) continue;
    staging.stage_bytes += staging.general
                               ? stretches * stretch_bytes(capacity, traffic.inputs[i].dtype)
                               : geometry.block_threads() * geometry.packs * kPackBytes;
  }
  for (const Rows& output : traffic.outputs) {
    if (!staging.general || output.data == nullptr) continue;
    if (writes_straight(output, pass.pack, traffic.width, staging.flat)) continue;
    staging.output_pitch = std::max(staging.output_pitch, stretch_bytes(capacity, output.dtype));
  }
  return stretches * staging.output_pitch;
}

void set_stages(const RowTraffic& traffic, int stages, int output_bytes, RowPass& pass) {
  const Geometry& geometry = pass.geometry;
  Staging& staging = pass.staging;
  staging.stages = stages;
  staging.output_offset = stages * staging.stage_bytes;
  // At the end the same memory takes a float for each column of each layer of teams.
  const int summing_threads = geometry.block_threads() / std::max(1, kWarp / geometry.threads);
  const int summing_bytes =
      traffic.gradients > 0 ? summing_threads * geometry.packs * pass.pack * 4 : 0;
  staging.fold_offset = std::max(staging.output_offset + output_bytes, summing_bytes);
  pass.shared_bytes = staging.fold_offset + geometry.fold_bytes();
}

int blocks_by_shared_memory(const RowPass& pass, const Card& card) {
  return (card.shared_bytes + kReservedSharedBytes) /
         (round_up(pass.shared_bytes, 128) + kReservedSharedBytes);
}

}  // namespace

bool RowTraffic::uniform() const {
  return width % pack() == 0 && all_operands(*this, [&](const auto& operand) {
           return operand.dtype == inputs[0].dtype && starts_aligned(operand);
         });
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

RowPass direct_pass(const RowTraffic& traffic, std::span<const Variant> variants, Cut cut,
                    int teams, const Card& card) {
  RowPass pass = start_pass(traffic, variants, cut.packs, cut, teams, card);
  require(!pass.geometry.split(), "the direct skeleton holds whole rows");
  pass.shared_bytes = pass.geometry.fold_bytes();
  return pass;
}

RowPass staged_pass(const RowTraffic& traffic, std::span<const Variant> variants, Cut cut,
                    StagedChoices choices, const Card& card, const Forced& forced) {
  RowPass pass = start_pass(traffic, variants, cut.packs * traffic.pack(), cut,
                            forced.teams.value_or(choices.teams), card);
  Geometry& geometry = pass.geometry;
  pass.staged = true;
  pass.reversed = forced.reversed.value_or(choices.reversed ? 1 : 0) != 0;
  pass.staging.general = !traffic.uniform() || forced.general == 1;
  pass.staging.flat = pass.staging.general && geometry.threads < kWarp && geometry.pieces == 1 &&
                      traffic.width % pass.pack != 0 && traffic.dense();
  const int output_bytes = lay_out_stage(traffic, pass);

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
  const std::int64_t waves = std::max<std::int64_t>(forced.waves.value_or(choices.waves),
                                                    ceil_div(groups, wave * kMostTurns));
  geometry.row_blocks =
      std::min({groups, kMostRowBlocks, forced.row_blocks ? *forced.row_blocks : wave * waves});
  const std::int64_t turns = ceil_div(groups, geometry.row_blocks);
  if (turns < pass.staging.stages) set_stages(traffic, static_cast<int>(turns), output_bytes, pass);
  return pass;
}

}  // namespace foldnorm::plan
