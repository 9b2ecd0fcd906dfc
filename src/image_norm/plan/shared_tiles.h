// Cuts an image norm into tiles in shared memory. The figures are from an H100.
#pragma once

#include <bit>
#include <stdexcept>

#include "image_norm/plan/forced.h"
#include "image_norm/plan/layers.h"

namespace foldnorm::plan {

// A thread's terms and its part in the folds cost as much as 50 elements of a tile. So blocks of
// 128 threads are up to a third quicker than ones of 256 with the same tile.
inline constexpr std::int64_t kBytesForThread = 200;
inline constexpr int kSharedTileThreads = 256;
// For each operand that is loaded. Several blocks of this size share an SM, so that some
// load while others compute.
inline constexpr std::int64_t kBlockBytes = 26 << 10;
inline constexpr std::int64_t kSplitTileBytes = 16 << 10;
inline constexpr std::int64_t kLeastBlockBytes = 8 << 10;
// Short pieces of planes leave L2 with what the map reads first. More tiles than the second number
// would cost a float32 accumulator its accuracy.
inline constexpr std::int64_t kSplitTiles = 8;
inline constexpr std::int64_t kMostSplitTiles = 64;

class SharedTileCuts : Layers {
 public:
  SharedTileCuts(const ImageTraffic& traffic, const Card& card, const ImageForced& forced)
      : Layers(traffic, card, forced),
        operands_(traffic.is_backward() ? 2 : 1),
        channel_bytes_(problem.positions * traffic.loaded_bytes()),
        all_bytes_(traffic.elements() * traffic.loaded_bytes()),
        // Small problems get small blocks, so that they reach every SM.
        block_bytes_(
            std::clamp(all_bytes_ / (2 * card.sms), kLeastBlockBytes, operands_ * kBlockBytes)) {}

  [[nodiscard]] std::optional<ImagePass> whole(int turns) const {
    const int channels = whole_layer(block_bytes_ / channel_bytes_,
                                     traffic.is_backward() ? kPackBytes : kSectorBytes);
    if (channels > most_channels(channels)) return std::nullopt;
    const std::int64_t layer_bytes = channels * channel_bytes_;
    const std::int64_t on_chip = card.shared_bytes / 4;
    std::int64_t pieces = std::min<std::int64_t>(
        std::bit_ceil<std::uint64_t>(ceil_div(2 * layer_bytes, 3 * block_bytes_)),
        kPortableCluster);
    // Forward, three blocks of rows on an SM are better than the largest clusters.
    const std::int64_t in_piece =
        traffic.is_planar() || traffic.is_backward() ? on_chip : 5 * on_chip / 4;
    while (layer_bytes > pieces * in_piece && pieces < kMaxCluster) pieces *= 2;
    pieces = std::min<std::int64_t>(pieces, card.max_cluster);
    // A piece's part of a plane should fill cache lines.
    if (traffic.is_planar() && layer_bytes <= on_chip)
      pieces = std::min(pieces, ceil_div(problem.positions, kLineBytes));
    pieces = forced.pieces.value_or(static_cast<int>(pieces));

    // What does not stay on chip is read again, and must still be in L2.
    const std::int64_t piece_bytes = ceil_div(layer_bytes, pieces);
    const std::int64_t cached = card.cache_bytes / (8 * card.sms);
    if (piece_bytes > on_chip + cached && forced.split != 0) return std::nullopt;
    const bool stays = piece_bytes <= 3 * on_chip / 2;
    // In the largest clusters that is up to half slower than a split.
    if (!stays && pieces > kPortableCluster && forced.split != 0) return std::nullopt;
    const std::int64_t tiles =
        forced.tiles.value_or(stays ? 1 : static_cast<int>(ceil_div(piece_bytes, on_chip / 2)));
    if (tiles > kMostSplitTiles && forced.split != 0) return std::nullopt;
    // Registers would let fewer of the largest clusters run at once than shared memory does.
    const bool is_crowded = pieces > kPortableCluster && !traffic.is_planar();
    ImageCut cut = cut_of(Step::whole, channels, ceil_div(problem.positions, pieces * tiles),
                          is_crowded ? kSharedTileThreads / 2 : kSharedTileThreads);
    cut.piece_tiles = static_cast<int>(tiles);
    if (cut.tile_positions * tiles >= problem.positions) cut.turns = turns;
    return if_it_fits(cut);
  }

  [[nodiscard]] ImagePass split(Step step) const {
    std::int64_t tile_bytes = forced.tile_kib ? *forced.tile_kib << 10
                                              : std::min(operands_ * kSplitTileBytes, block_bytes_);
    // Short segments take several times their size in shared memory.
    for (; tile_bytes > 0; tile_bytes /= 2) {
      if (const auto pass = if_it_fits(split_cut(step, tile_bytes))) return *pass;
    }
    throw std::invalid_argument("no such plan: the tiles do not fit in a block");
  }

 private:
  [[nodiscard]] ImageCut split_cut(Step step, std::int64_t tile_bytes) const {
    const int channels = split_layer(2 * tile_bytes / channel_bytes_);
    // A layer of less than two tiles is taken as one.
    const std::int64_t tiles = std::max<std::int64_t>(channels * channel_bytes_ / tile_bytes, 1);
    ImageCut cut = cut_of(step, channels, ceil_div(problem.positions, tiles));
    const std::int64_t real_tiles = ceil_div(problem.positions, cut.tile_positions);
    std::int64_t wanted =
        std::clamp<std::int64_t>(all_bytes_ / tile_bytes / (16 * card.sms), 2, kSplitTiles);
    // A fold of rows ends with four entries from each thread, so one wave of long pieces is up to
    // 9% quicker.
    if (!traffic.is_planar()) {
      const std::int64_t units = problem.samples * (problem.channels / channels);
      wanted = std::min(ceil_div(real_tiles, std::max<std::int64_t>(2 * card.sms / units, 1)),
                        kMostSplitTiles);
    }
    // A map of rows is up to a tenth quicker with one tile for each block.
    wanted = step == Step::map ? forced.map_tiles.value_or(traffic.is_planar() ? 2 : 1)
                               : forced.tiles.value_or(static_cast<int>(wanted));
    cut.piece_tiles = static_cast<int>(ceil_div(real_tiles, ceil_div(real_tiles, wanted)));
    return cut;
  }

  // For tiles of at least that many positions.
  [[nodiscard]] ImageCut cut_of(Step step, int channels, std::int64_t positions,
                                int most_threads = kSharedTileThreads) const {
    const int grain = grain_of(channels);
    const int slots = channels / kGrains[grain].channels;
    require(slots > 0 && positions < 1 << 20, "the tiles do not fit in shared memory");
    // A fold of rows in several tiles pays for its threads only once.
    const bool is_long_fold =
        step == Step::fold && !traffic.is_planar() && 4 * positions < problem.positions;
    const std::int64_t threads = forced.threads.value_or(
        is_long_fold
            ? kSharedTileThreads
            : static_cast<int>(std::clamp<std::int64_t>(
                  channels * positions * traffic.loaded_bytes() / kBytesForThread,
                  has_many_short_planes(traffic, card) ? kWarp : kSharedTileThreads / 2,
                  traffic.is_planar() ? most_threads
                                      : std::min(most_threads, kSharedTileThreads / operands_))));
    const std::int64_t grains = ceil_div(positions, kGrains[grain].positions);
    int walkers =
        static_cast<int>(std::clamp<std::int64_t>((threads + slots / 2) / slots, 1, grains));
    if (traffic.is_planar()) {
      walkers = walkers >= kWarp
                    ? (walkers + kWarp / 2) / kWarp * kWarp
                    : static_cast<int>(std::bit_floor<unsigned>(walkers + walkers / 2));
    }
    walkers = std::max(std::min(walkers, kMaxImageThreads / slots), 1);
    return {step,
            grain,
            channels,
            walkers,
            tile_positions(positions, walkers),
            1,
            forced.stages.value_or(2)};
  }

  int operands_;                // that are loaded
  std::int64_t channel_bytes_;  // that are loaded, in one sample
  std::int64_t all_bytes_;
  std::int64_t block_bytes_;
};

}  // namespace foldnorm::plan
