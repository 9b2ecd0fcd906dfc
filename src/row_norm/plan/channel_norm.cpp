// The figures beside the constants are from an H100.
#include "row_norm/plan/channel_norm.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kTileBytes = 32 << 10;
constexpr std::int64_t kLeastTileBytes = 8 << 10;
// Of one channel in a tile. Shorter segments waste much of the sectors at their ends.
constexpr int kSegmentBytes = 64;
constexpr int kSectorBytes = 32;
// Up to this input and these channels, blocks of half the size are a tenth quicker.
constexpr std::int64_t kSmallBytes = 6 << 20;
constexpr int kFewChannels = 96;
// With fewer elements, a thread's own setup is most of its work.
constexpr std::int64_t kFewestForThread = 20;
constexpr int kPairBytes = 2 * sizeof(float);
// More additions to one float32 accumulator would cost accuracy.
constexpr std::int64_t kMostTurns = 256;

struct ChannelTraffic {
  const ChannelNorm& problem;
  ConstVolume incoming;  // absent in a forward pass
  ConstVolume result;
};

void lay_out(const ChannelTraffic& traffic, int positions, int threads, ChannelPlan& plan) {
  const ChannelNorm& problem = traffic.problem;
  ChannelTiling& tiling = plan.tiling;
  tiling.tile_positions = positions;
  tiling.slots = positions / plan.run;
  tiling.by_slots = Divisor(tiling.slots);
  tiling.walkers = std::clamp(threads / tiling.slots, 1, problem.channels);
  plan.threads = round_up(tiling.slots * tiling.walkers, kWarp);
  tiling.by_position =
      Segments::of(positions, tiling.walkers, plan.run * tiling.walkers, plan.threads);
  // Few lanes to a channel need few shuffles, as long as all threads have work.
  tiling.channel_lanes = Segments::of(problem.channels, tiling.slots, 1, plan.threads).lanes;
  const auto tile = [&](const ConstVolume& volume) {
    if (volume.data == nullptr) return TileLayout{};
    return lay_out_tile({volume.data, size_of(volume.dtype), problem.positions, volume.strides[2],
                         problem.channels, volume.strides[1], problem.samples, volume.strides[0]},
                        positions, positions * size_of(volume.dtype) >= kSegmentBytes ? 4 : 1,
                        plan.threads);
  };
  tiling.input = tile(problem.input);
  tiling.incoming = tile(traffic.incoming);

  const bool is_backward = traffic.incoming.data != nullptr;
  const bool keeps_gated = is_backward && is_fused(problem.epilogue);
  // An odd number of slots from one channel to the next spreads them over the banks.
  tiling.gated.item_step = sizeof(float);
  tiling.gated.depth_step = keeps_gated ? (tiling.slots | 1) * plan.run * int{sizeof(float)} : 0;
  plan.shared_bytes = tiling.input.shared_bytes;
  const auto room = [&](int bytes) {
    return std::exchange(plan.shared_bytes, plan.shared_bytes + round_up(bytes, kPackBytes));
  };
  tiling.rooms = {
      room(tiling.incoming.shared_bytes),
      room(tiling.by_position.bytes()),
      room(positions * kPairBytes),
      room(is_backward ? positions * kPairBytes : 0),
      room(problem.channels * (is_backward && !keeps_gated ? kPairBytes / 2 : kPairBytes)),
      room(is_backward ? problem.channels * kPairBytes : 0),
      room(problem.channels * tiling.gated.depth_step)};
}

struct BlockSize {
  std::int64_t tile_bytes;
  std::int64_t threads;
};

BlockSize choose_block(const ChannelTraffic& traffic, std::int64_t position_bytes, const Card& card,
                       const RowForced& forced) {
  const ChannelNorm& problem = traffic.problem;
  const int size = size_of(problem.input.dtype);
  const bool is_backward = traffic.incoming.data != nullptr;
  const std::int64_t sample_bytes = position_bytes * problem.positions;
  const std::int64_t input_bytes = problem.samples * problem.channels * problem.positions * size;
  const std::int64_t least_bytes = position_bytes * kSegmentBytes / size;
  // Small problems get small tiles, so that they reach every SM.
  BlockSize block = {
      std::clamp(sample_bytes * problem.samples / (2 * card.sms), kLeastTileBytes, kTileBytes),
      kThreads};
  if (input_bytes <= kSmallBytes && problem.channels <= kFewChannels) {
    block = {std::min(block.tile_bytes, kLeastTileBytes * (is_backward ? 2 : 1)), kThreads / 2};
  }
  // An activation leaves few instructions for a thread's setup. On an H200 this gains up to a
  // sixth.
  if (is_fused(problem.epilogue) && size == 2 && input_bytes > kSmallBytes &&
      problem.channels <= kFewChannels * (is_backward ? 4 : 2)) {
    block = {std::min(block.tile_bytes, 3 * kLeastTileBytes), kThreads / 2};
  }
  // Segments that start within a sector waste one each, so long ones are up to a fifth quicker.
  // The 16-bit backward pass is bound by instructions instead.
  if (input_bytes > kSmallBytes && problem.positions * size % kSectorBytes != 0 &&
      4 * least_bytes >= kTileBytes && (!is_backward || size == 4) &&
      sample_bytes > 2 * kTileBytes && card.shared_bytes > 6 * kTileBytes) {
    block = {2 * kTileBytes, 2 * kThreads};
  }
  block.tile_bytes = std::max(block.tile_bytes, least_bytes);
  // Short planes are one run of memory only if they are taken whole, which is a third quicker.
  if (problem.positions * size <= 8 * kSegmentBytes && sample_bytes <= card.shared_bytes / 3 &&
      problem.samples >= card.sms)
    block.tile_bytes = std::max(block.tile_bytes, sample_bytes);
  if (forced.tile_kib) block.tile_bytes = *forced.tile_kib << 10;
  if (block.tile_bytes > 2 * kTileBytes) block.threads = 2 * kThreads;
  if (problem.samples >= 4 * card.sms) {
    block.threads =
        std::min(block.threads,
                 round_up(ceil_div(problem.channels * problem.positions, kFewestForThread), kWarp));
  }
  return block;
}

ChannelPlan plan_tiles(const ChannelTraffic& traffic, const Card& card, const RowForced& forced) {
  const ChannelNorm& problem = traffic.problem;
  require(problem.channels <= most_norm_channels(card, is_fused(problem.epilogue)),
          "too many channels for this card");
  const bool takes_fours =
      forced.scalar != 1 && problem.positions % 4 == 0 && has_aligned_fours(problem.input, 2) &&
      has_aligned_fours(traffic.incoming, 2) && has_aligned_fours(traffic.result, 2);
  ChannelPlan plan = {.run = takes_fours ? 4 : 1, .overlaps_launches = card.overlaps_launches};
  const int size = size_of(problem.input.dtype);
  const std::int64_t position_bytes =
      problem.channels * (size + (traffic.incoming.data ? size_of(traffic.incoming.dtype) : 0));
  const auto [tile_bytes, most_threads] = choose_block(traffic, position_bytes, card, forced);
  const int threads = forced.block_threads.value_or(static_cast<int>(most_threads));
  require(threads <= kMaxChannelThreads, "too many threads for this kernel");

  for (std::int64_t most =
           std::clamp<std::int64_t>(tile_bytes / position_bytes, plan.run, threads * plan.run);
       ; most /= 2) {
    // Tiles start on sectors, if they are long enough and the planes do.
    const bool on_sectors =
        problem.positions * size % kSectorBytes == 0 || problem.positions > 4 * most;
    const int multiple =
        on_sectors && most >= kSegmentBytes / size ? kSectorBytes / size : plan.run;
    const std::int64_t tiles = ceil_div(problem.positions, most / multiple * multiple);
    lay_out(traffic,
            static_cast<int>(std::min(round_up(ceil_div(problem.positions, tiles), multiple),
                                      problem.positions)),
            threads, plan);
    if (plan.shared_bytes <= card.shared_bytes) break;
    require(most >= 2 * plan.run || plan.run > 1, "the tiles do not fit in shared memory");
    if (most < 2 * plan.run) plan.run = 1;
  }

  ChannelTiling& tiling = plan.tiling;
  const std::int64_t tiles = ceil_div(problem.positions, tiling.tile_positions);
  require(tiles * problem.samples <= std::numeric_limits<std::int32_t>::max(),
          "too many blocks for one grid");
  tiling.tiles = static_cast<unsigned>(tiles);
  tiling.last_positions = static_cast<int>(problem.positions - (tiles - 1) * tiling.tile_positions);
  plan.blocks = tiling.all_tiles = static_cast<unsigned>(tiles * problem.samples);
  return plan;
}

}  // namespace

// Two tiles of one position take up to 32 bytes a channel each, and its sums and weight 12. A fused
// epilogue adds the bias, and the gradient through it.
int most_norm_channels(const Card& card, bool is_fused) {
  return (card.shared_bytes - (24 << 10)) / (is_fused ? 96 : 76);
}

ChannelPlan make_plan(const ChannelNormForward& args, const Card& card, const RowForced& forced) {
  return plan_tiles({args.problem, {}, as_const(args.output)}, card, forced);
}

ChannelPlan make_plan(const ChannelNormBackward& args, const Card& card, const RowForced& forced) {
  ChannelPlan plan =
      plan_tiles({args.problem, args.grad_output, as_const(args.grad_input)}, card, forced);
  if (args.grad_weight.data == nullptr && args.grad_bias.data == nullptr) return plan;
  const std::int64_t resident =
      card.sms * std::min(card.shared_bytes / plan.shared_bytes, 1024 / plan.threads);
  const std::int64_t turns =
      forced.turns.value_or(std::min(ceil_div<std::int64_t>(plan.blocks, resident), kMostTurns));
  plan.blocks = static_cast<unsigned>(ceil_div<std::int64_t>(plan.blocks, turns));
  plan.merge = {merge_job(1, args.problem.channels, plan.blocks, 1), MergeJob{}};
  plan.partials_bytes = std::size_t{plan.blocks} * args.problem.channels * kPairBytes;
  return plan;
}

std::string describe(const ChannelPlan& plan) {
  return "channels run=" + std::to_string(plan.run) +
         " block_threads=" + std::to_string(plan.threads) +
         " positions=" + std::to_string(plan.tiling.tile_positions) +
         " turns=" + std::to_string(ceil_div(plan.tiling.all_tiles, plan.blocks));
}

}  // namespace foldnorm::plan
