// Cuts an image norm into pieces that are held in registers. The figures are from an H100.
#pragma once

#include <bit>

#include "image_norm/plan/forced.h"
#include "image_norm/plan/layers.h"

namespace foldnorm::plan {

// In elements for each SM. Below the first, half the grains shorten a thread's way
// through the kernel. Up to the second, a problem is only a wave or two of register tiles. Above
// the third, a forward pass of planes is up to 9% quicker in tiles.
inline constexpr std::int64_t kLoadForAllRuns = 8 << 10;
inline constexpr std::int64_t kSmallLoad = 64 << 10;
inline constexpr std::int64_t kLargeLoad = 256 << 10;
// Smaller blocks take turns at their barriers, and larger ones need smaller clusters.
inline constexpr int kRegisterSplitThreads = 128;
inline constexpr int kRegisterRowThreads = 160;
inline constexpr int kRegisterPlaneThreads = 256;
inline constexpr int kMostRegisterPieces = 64;  // of a fold; more leave too many partial statistics

// Registers keep a third as much in flight as shared memory, but take half the instructions. Tiles
// win only in a large forward pass, by up to a third if it waits for a cluster.
class RegisterTileCuts : Layers {
 public:
  RegisterTileCuts(const ImageTraffic& traffic, const Card& card, const ImageForced& forced)
      : Layers(traffic, card, forced),
        load_(traffic.elements() / card.sms),
        runs_(forced.grains.value_or(load_ < kLoadForAllRuns ? kRegisterTileGrains / 2
                                                             : kRegisterTileGrains)) {
    // A warp's load should take whole sectors of each plane.
    if (traffic.is_planar() && !forced.grains)
      runs_ = static_cast<int>(std::min<std::int64_t>(runs_, problem.positions / 16));
  }

  [[nodiscard]] std::optional<ImagePass> whole() const {
    if (!is_possible() || forced.register_tile == 0) return std::nullopt;
    const std::int64_t in_block =
        elements_of(traffic.is_planar() ? kRegisterPlaneThreads : kRegisterRowThreads);
    const int channels = whole_layer(in_block / problem.positions, kPackBytes);
    if (forced.pieces) return pass_of(Step::whole, channels, *forced.pieces);
    const std::int64_t elements = channels * problem.positions;
    // A cluster costs more than twice the threads.
    if (elements <= 2 * in_block) {
      if (const auto pass = pass_of(Step::whole, channels, 1)) return pass;
    }
    std::int64_t pieces = ceil_div(elements, in_block);
    // In a wide layer of rows, larger blocks have fewer totals to exchange: up to a quarter
    // quicker.
    if (!traffic.is_planar() && channels >= 4 * kWarp && !forced.threads) {
      const std::int64_t fewer = std::min<std::int64_t>(ceil_div(pieces, 2), kPortableCluster);
      if (const auto pass = pass_of(Step::whole, channels, fewer)) return pass;
    }
    // Most planes are cut evenly by a power of two, which leaves no lane idle.
    if (traffic.is_planar())
      pieces = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(pieces));
    pieces = std::min<std::int64_t>(pieces, card.max_cluster);
    for (std::int64_t fewer = pieces; fewer > 1 && load_ <= kSmallLoad; --fewer) {
      const auto pass = pass_of(Step::whole, channels, fewer);
      if (!pass) break;
      if (runs_at_once(*pass)) return pass;
    }
    return pass_of(Step::whole, channels, pieces);
  }

  [[nodiscard]] std::optional<ImagePass> split(Step step) const {
    if (!is_possible()) return std::nullopt;
    const bool is_cached = stays_in_cache(traffic, card);
    const std::int64_t in_block =
        elements_of(kRegisterSplitThreads * (is_cached || traffic.is_backward() ? 1 : 2));
    const int channels = split_layer(in_block / problem.positions);
    const std::int64_t pieces = ceil_div(channels * problem.positions, in_block);
    const bool is_small = load_ <= kSmallLoad / 2;
    const bool is_good = traffic.is_backward() || is_small;
    // Each piece of rows reads its sides again, and leaves sums for all its channels. On an H200
    // shared tiles fold larger problems up to a sixth quicker.
    const bool suits_rows = (is_small || (traffic.is_backward() && !has_sides(problem))) &&
                            (pieces == 1 || 30 * pieces <= problem.positions);
    // A fold from memory is quicker in long pieces, which also leave fewer partial statistics.
    const bool is_good_fold = traffic.is_planar()
                                  ? (is_cached || pieces <= kMostRegisterPieces) &&
                                        (is_good || problem.positions >= 4 * kRegisterSplitThreads)
                                  : is_cached && suits_rows;
    if (step == Step::map ? !is_wanted(forced.register_map, is_good || pieces > 2)
                          : !is_wanted(forced.register_tile, is_good_fold)) {
      return std::nullopt;
    }
    return pass_of(step, channels, pieces);
  }

  // A cluster cannot span two groups of SMs, and a second wave doubles the time.
  [[nodiscard]] bool runs_at_once(const ImagePass& pass) const {
    const int registers = register_tile_registers(kGrains[pass.grain], traffic.is_backward(),
                                                  size_of(problem.input.dtype));
    const int resident = std::max(
        std::min(65536 / (registers * pass.threads), card.shared_bytes / pass.shared_bytes), 1);
    return pass.blocks / pass.cluster <=
           static_cast<unsigned>(card.resident_clusters[ceil_div(pass.cluster, resident)]);
  }

 private:
  static bool is_wanted(std::optional<int> choice, bool otherwise) {
    return choice ? *choice == 1 : otherwise;
  }

  [[nodiscard]] bool is_possible() const {
    const bool is_forced = forced.register_tile == 1 || forced.register_map == 1;
    return runs_ > 1 && (is_forced || !has_many_short_planes(traffic, card)) &&
           traffic.is_uniform() && grain_of(problem.channels) > 0;
  }

  [[nodiscard]] std::int64_t elements_of(int threads) const {
    return std::int64_t{4} * runs_ * forced.threads.value_or(threads);
  }

  [[nodiscard]] std::optional<ImagePass> pass_of(Step step, int channels,
                                                 std::int64_t pieces) const {
    const int grain = grain_of(channels);
    const std::int64_t least = ceil_div(problem.positions, pieces);
    if (grain == 0 || channels * least > 4 * runs_ * kMaxImageThreads) return std::nullopt;
    const int positions = tile_positions(least, 1);
    int walkers = ceil_div(positions, runs_ * kGrains[grain].positions);
    // Each of a thread's loads starts on a sector.
    if (traffic.is_planar() && walkers > 2) walkers = round_up(walkers, 4);
    return if_it_fits({step, grain, channels, walkers, positions, 1, 1, 1, true});
  }

  std::int64_t load_;  // elements for each SM
  int runs_;           // for each thread
};

}  // namespace foldnorm::plan
