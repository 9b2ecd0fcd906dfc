// Cuts the passes that meet a residual. The figures are from an H200.
#pragma once

#include <bit>

#include "image_norm/plan/forced.h"
#include "image_norm/plan/layers.h"

namespace foldnorm::plan {

inline constexpr int kStreamedThreads = 128;
// In grains of four for each thread. A map's are enough to pay for its terms. A fold has more, to
// leave few partial sums, but no more than a float32 accumulator takes without loss.
inline constexpr std::int64_t kStreamedMapGrains = 8;
inline constexpr std::int64_t kFewestStreamedFoldGrains = 32;
inline constexpr std::int64_t kMostStreamedFoldGrains = 64;
inline constexpr int kStreamedFoldBlocksForSm = 8;

class StreamedTileCuts : Layers {
 public:
  StreamedTileCuts(const ImageTraffic& traffic, const Card& card, const ImageForced& forced)
      : Layers(traffic, card, forced) {}

  [[nodiscard]] ImagePass split(Step step) const {
    const std::int64_t threads = forced.streamed_threads.value_or(kStreamedThreads);
    const std::int64_t in_block = 4 * threads * forced.streamed_grains.value_or(grains(step));
    const int channels = split_layer(
        std::min(in_block / problem.positions,
                 traffic.is_planar() ? threads / fewest_walkers() : kMostSplitChannels));
    const int grain = grain_of(channels);
    const int positions = tile_positions(
        ceil_div(problem.positions, ceil_div(channels * problem.positions, in_block)), 1);
    auto walkers = static_cast<unsigned>(
        std::clamp<std::int64_t>(threads / (channels / kGrains[grain].channels), 1,
                                 ceil_div(positions, kGrains[grain].positions)));
    if (traffic.is_planar()) walkers = std::bit_floor(walkers);
    return image_pass(traffic, {.step = step,
                                .grain = grain,
                                .channels = channels,
                                .walkers = static_cast<int>(walkers),
                                .tile_positions = positions,
                                .piece_tiles = 1,
                                .stages = 1,
                                .streams = true});
  }

 private:
  // Along a plane. Fewer would take parts of sectors, and more leave a thread too little for its
  // setup, which doubles the time of 7 x 7.
  [[nodiscard]] int fewest_walkers() const {
    const int forward = problem.positions < 64 ? 8 : 16;
    return forced.streamed_walkers.value_or(traffic.is_backward() ? forward / 2 : forward);
  }

  [[nodiscard]] int grains(Step step) const {
    if (step == Step::map) return kStreamedMapGrains;
    return static_cast<int>(std::clamp(
        traffic.elements() / (4 * kStreamedThreads * kStreamedFoldBlocksForSm * card.sms),
        kFewestStreamedFoldGrains, kMostStreamedFoldGrains));
  }
};

}  // namespace foldnorm::plan
