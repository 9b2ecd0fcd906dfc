// The figures beside the constants are from an H100.
#include "plan/image_cuts.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace foldnorm::plan {
namespace {

// A thread's terms and its part in the folds cost as much as 50 elements of a tile. So blocks of
// 128 threads are up to a third quicker than ones of 256 with the same tile.
constexpr std::int64_t kBytesForThread = 200;
constexpr int kTiledThreads = 256;
// In elements for each multiprocessor. Below the first, half the grains shorten a thread's way
// through the kernel. Up to the second, a problem is only a wave or two of held pieces. Above the
// third, a forward pass of planes is up to 9% quicker in tiles.
constexpr std::int64_t kLoadForAllRuns = 8 << 10;
constexpr std::int64_t kSmallLoad = 64 << 10;
constexpr std::int64_t kLargeLoad = 256 << 10;
// Smaller blocks take turns at their barriers, and larger ones need smaller clusters.
constexpr int kHeldSplitThreads = 128;
constexpr int kHeldRowThreads = 160;
constexpr int kHeldPlaneThreads = 256;
constexpr int kMostHeldPieces = 64;  // of a fold; more leave too many partial statistics
// For each operand that is loaded.
constexpr std::int64_t kBlockBytes = 26 << 10;
constexpr std::int64_t kSplitTileBytes = 16 << 10;
constexpr std::int64_t kLeastBlockBytes = 8 << 10;
constexpr int kSectorBytes = 32;
// Short pieces of planes leave L2 with what the map reads first. More tiles than the second number
// would cost a float32 accumulator its accuracy.
constexpr std::int64_t kSplitTiles = 8;
constexpr std::int64_t kMostSplitTiles = 64;
constexpr int kMostSplitChannels = 128;
constexpr int kPortableCluster = 8;

// The largest divisor of `number`, up to `most`, for which holds(divisor); or else 0.
template <class Holds>
int largest_divisor(int number, std::int64_t most, Holds holds) {
  for (int divisor = static_cast<int>(std::min<std::int64_t>(number, most)); divisor > 0;
       --divisor) {
    if (number % divisor == 0 && holds(divisor)) return divisor;
  }
  return 0;
}

// Whether most of a second read would come from L2.
bool stays_in_cache(const ImageTraffic& traffic, const Card& card) {
  return 4 * traffic.elements() * size_of(traffic.problem.input.dtype) <=
         3 * std::int64_t{card.cache_bytes};
}

// What both kinds of piece choose alike.
class Layers {
 protected:
  Layers(const ImageTraffic& traffic, const Card& card, const Forced& forced)
      : traffic(traffic), problem(traffic.problem), card(card), forced(forced) {}

  [[nodiscard]] int grain_of(int channels) const {
    return forced.general == 1 ? 0 : traffic.grain(channels);
  }

  [[nodiscard]] int most_channels(int channels) const {
    return kMaxImageThreads * kGrains[grain_of(channels)].channels;
  }

  // As many groups as make up `filling` channels, or else as few as read well.
  [[nodiscard]] int whole_layer(std::int64_t filling, int unit) const {
    if (forced.channels) return *forced.channels;
    const int group = traffic.group_channels();
    const int most = most_channels(problem.channels);
    const auto suits = [&](int groups) { return reads_well(groups * group, unit); };
    if (const int groups = largest_divisor(
            problem.groups, std::min<std::int64_t>(filling, most / 4) / group, suits))
      return groups * group;
    for (int groups = 1; groups <= std::min(problem.groups, most / group); ++groups) {
      if (problem.groups % groups == 0 && suits(groups)) return groups * group;
    }
    return std::max(largest_divisor(problem.groups, most / group, [](int) { return true; }), 1) *
           group;
  }

  [[nodiscard]] int split_layer(std::int64_t filling) const {
    if (forced.channels) return *forced.channels;
    const int group = traffic.group_channels();
    const std::int64_t most = std::clamp<std::int64_t>(
        filling, traffic.is_planar() ? 1 : 2 * kLineBytes / size_of(problem.input.dtype),
        kMostSplitChannels);
    const auto fits_groups = [&](int channels) {
      return channels % group == 0 || group % channels == 0;
    };
    const auto suits = [&](int channels) {
      return fits_groups(channels) && reads_well(channels, kSectorBytes);
    };
    if (const int channels = largest_divisor(problem.channels, most, suits)) return channels;
    if (const int channels = largest_divisor(problem.channels, most, [&](int each) {
          return fits_groups(each) && reads_well(each, kPackBytes);
        })) {
      return channels;
    }
    if (const int channels = largest_divisor(problem.channels, kMaxImageThreads, suits))
      return channels;
    return largest_divisor(problem.channels, kMaxImageThreads, fits_groups);
  }

  // Tiles of planes start on sectors.
  [[nodiscard]] int tile_positions(std::int64_t least, int multiple_of_rows) const {
    const int multiple = traffic.is_planar() ? kSectorBytes / 2 : multiple_of_rows;
    return static_cast<int>(std::min(round_up(least, multiple), problem.positions));
  }

  [[nodiscard]] std::optional<ImagePass> if_it_fits(const ImageCut& cut) const {
    if (cut.channels / kGrains[cut.grain].channels * cut.walkers > kMaxImageThreads)
      return std::nullopt;
    const ImagePass pass = image_pass(traffic, cut);
    if (pass.shared_bytes > card.shared_bytes || pass.cluster > card.max_cluster)
      return std::nullopt;
    return pass;
  }

  const ImageTraffic& traffic;
  const ImageNorm& problem;
  const Card& card;
  const Forced& forced;

 private:
  // Channels-last rows should be two sectors or more, and a whole number of `unit` bytes.
  [[nodiscard]] bool reads_well(int channels, int unit) const {
    const int bytes = channels * size_of(problem.input.dtype);
    return traffic.is_planar() || channels == problem.channels ||
           (bytes % unit == 0 && bytes >= 2 * kSectorBytes);
  }
};

// Registers keep a third as much in flight as shared memory, but take half the instructions. Tiles
// win only in a large forward pass, by up to a third if it waits for a cluster.
class HeldCuts : Layers {
 public:
  HeldCuts(const ImageTraffic& traffic, const Card& card, const Forced& forced)
      : Layers(traffic, card, forced),
        load_(traffic.elements() / card.multiprocessors),
        runs_(forced.packs.value_or(load_ < kLoadForAllRuns ? kHeldRuns / 2 : kHeldRuns)) {
    // A warp's load should take whole sectors of each plane.
    if (traffic.is_planar() && !forced.packs)
      runs_ = static_cast<int>(std::min<std::int64_t>(runs_, problem.positions / 16));
  }

  [[nodiscard]] std::optional<ImagePass> whole() const {
    if (!is_possible() || forced.held == 0) return std::nullopt;
    const std::int64_t in_block =
        elements_of(traffic.is_planar() ? kHeldPlaneThreads : kHeldRowThreads);
    const int channels = whole_layer(in_block / problem.positions, kPackBytes);
    if (forced.pieces) return pass_of(Step::whole, channels, *forced.pieces);
    const std::int64_t elements = channels * problem.positions;
    // A cluster costs more than twice the threads.
    if (elements <= 2 * in_block) {
      if (const auto pass = pass_of(Step::whole, channels, 1)) return pass;
    }
    std::int64_t pieces = ceil_div(elements, in_block);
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
        elements_of(kHeldSplitThreads * (is_cached || traffic.is_backward() ? 1 : 2));
    const int channels = split_layer(in_block / problem.positions);
    const std::int64_t pieces = ceil_div(channels * problem.positions, in_block);
    const bool is_good = traffic.is_backward() || load_ <= kSmallLoad / 2;
    // A fold from memory is quicker in long pieces, which also leave fewer partial statistics.
    const bool is_good_fold = (is_cached || (traffic.is_planar() && pieces <= kMostHeldPieces)) &&
                              (is_good || problem.positions >= 4 * kHeldSplitThreads);
    if (step == Step::map ? !is_wanted(forced.held_map, is_good || pieces > 2)
                          : !is_wanted(forced.held, is_good_fold)) {
      return std::nullopt;
    }
    return pass_of(step, channels, pieces);
  }

  // A cluster cannot span two groups of multiprocessors, and a second wave doubles the time.
  [[nodiscard]] bool runs_at_once(const ImagePass& pass) const {
    const int registers =
        held_registers(kGrains[pass.grain], traffic.is_backward(), size_of(problem.input.dtype));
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
    return runs_ > 1 && traffic.is_uniform() && grain_of(problem.channels) > 0;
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

  std::int64_t load_;  // elements for each multiprocessor
  int runs_;           // for each thread
};

class TiledCuts : Layers {
 public:
  TiledCuts(const ImageTraffic& traffic, const Card& card, const Forced& forced)
      : Layers(traffic, card, forced),
        operands_(traffic.is_backward() ? 2 : 1),
        channel_bytes_(problem.positions * traffic.loaded_bytes()),
        all_bytes_(traffic.elements() * traffic.loaded_bytes()),
        // Small problems get small blocks, so that they reach every multiprocessor.
        block_bytes_(std::clamp(all_bytes_ / (2 * card.multiprocessors), kLeastBlockBytes,
                                operands_ * kBlockBytes)) {}

  [[nodiscard]] std::optional<ImagePass> whole(int turns) const {
    const int channels = whole_layer(block_bytes_ / channel_bytes_,
                                     traffic.is_backward() ? kPackBytes : kSectorBytes);
    if (channels > most_channels(channels)) return std::nullopt;
    const std::int64_t layer_bytes = channels * channel_bytes_;
    const std::int64_t on_chip = card.shared_bytes / 4;
    std::int64_t pieces = std::min<std::int64_t>(
        std::bit_ceil<std::uint64_t>(ceil_div(2 * layer_bytes, 3 * block_bytes_)),
        kPortableCluster);
    while (layer_bytes > pieces * on_chip && pieces < kMaxCluster) pieces *= 2;
    pieces = std::min<std::int64_t>(pieces, card.max_cluster);
    // A piece's part of a plane should fill cache lines.
    if (traffic.is_planar() && layer_bytes <= on_chip)
      pieces = std::min(pieces, ceil_div(problem.positions, kLineBytes));
    pieces = forced.pieces.value_or(static_cast<int>(pieces));

    // What does not stay on chip is read again, and must still be in L2.
    const std::int64_t piece_bytes = ceil_div(layer_bytes, pieces);
    const std::int64_t cached = card.cache_bytes / (8 * card.multiprocessors);
    if (piece_bytes > on_chip + cached && forced.split != 0) return std::nullopt;
    const bool stays = piece_bytes <= 3 * on_chip / 2;
    // In the largest clusters that is up to half slower than a split.
    if (!stays && pieces > kPortableCluster && forced.split != 0) return std::nullopt;
    const std::int64_t tiles =
        forced.rounds.value_or(stays ? 1 : static_cast<int>(ceil_div(piece_bytes, on_chip / 2)));
    ImageCut cut = cut_of(Step::whole, channels, ceil_div(problem.positions, pieces * tiles));
    cut.piece_tiles = static_cast<int>(tiles);
    if (cut.tile_positions * tiles >= problem.positions) cut.turns = turns;
    return if_it_fits(cut);
  }

  [[nodiscard]] ImagePass split(Step step) const {
    std::int64_t tile_bytes =
        forced.tile ? *forced.tile << 10 : std::min(operands_ * kSplitTileBytes, block_bytes_);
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
    std::int64_t wanted = std::clamp<std::int64_t>(
        all_bytes_ / tile_bytes / (16 * card.multiprocessors), 2, kSplitTiles);
    // A fold of rows ends with four entries from each thread, so one wave of long pieces is up to
    // 9% quicker.
    if (!traffic.is_planar()) {
      const std::int64_t units = problem.samples * (problem.channels / channels);
      wanted = std::min(
          ceil_div(real_tiles, std::max<std::int64_t>(2 * card.multiprocessors / units, 1)),
          kMostSplitTiles);
    }
    wanted = real_tiles;
    wanted = step == Step::map ? forced.waves.value_or(2)
                               : forced.rounds.value_or(static_cast<int>(wanted));
    cut.piece_tiles = static_cast<int>(ceil_div(real_tiles, ceil_div(real_tiles, wanted)));
    return cut;
  }

  // For tiles of at least that many positions.
  [[nodiscard]] ImageCut cut_of(Step step, int channels, std::int64_t positions) const {
    const int grain = grain_of(channels);
    const int slots = channels / kGrains[grain].channels;
    require(slots > 0 && positions < 1 << 20, "the tiles do not fit in shared memory");
    // A fold of rows in several tiles pays for its threads only once.
    const bool is_long_fold =
        step == Step::fold && !traffic.is_planar() && 4 * positions < problem.positions;
    const std::int64_t threads = forced.threads.value_or(
        is_long_fold ? kTiledThreads
                     : static_cast<int>(std::clamp<std::int64_t>(
                           channels * positions * traffic.loaded_bytes() / kBytesForThread,
                           kTiledThreads / 2,
                           traffic.is_planar() ? kTiledThreads : kTiledThreads / operands_)));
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

// Partial gradients take at most half the input's size, or 2 MiB.
int turns_for_gradients(const ImageTraffic& traffic) {
  const ImageNorm& problem = traffic.problem;
  const std::int64_t room =
      std::max<std::int64_t>(traffic.elements() * size_of(problem.input.dtype) / 2, 2 << 20);
  return static_cast<int>(ceil_div(problem.samples * problem.channels * kStatisticBytes, room));
}

}  // namespace

std::optional<ImagePass> whole_pass(const ImageTraffic& traffic, bool sums_parameters,
                                    const Card& card, const Forced& forced) {
  if (forced.split == 1 || joins_samples(traffic.problem)) return std::nullopt;
  const int turns = sums_parameters ? forced.turns.value_or(turns_for_gradients(traffic)) : 1;
  const HeldCuts held_cuts(traffic, card, forced);
  const auto held = turns == 1 ? held_cuts.whole() : std::nullopt;
  if (forced.held == 1) return held;
  const bool is_small_cluster =
      held && (held->cluster <= kPortableCluster ||
               (traffic.is_planar() && held->threads <= kHeldPlaneThreads));
  const std::int64_t load = traffic.elements() / card.multiprocessors;
  const bool suits_registers =
      traffic.is_backward() ||
      (traffic.is_planar() ? load <= kLargeLoad
                           : load <= kSmallLoad || (held && held->cluster == 1));
  if ((is_small_cluster && suits_registers) || (held && held_cuts.runs_at_once(*held))) return held;
  // The largest clusters start so slowly that a second read from L2 is up to a fifth quicker.
  if (!is_small_cluster && turns == 1 && forced.split != 0 && stays_in_cache(traffic, card) &&
      (held || held_cuts.split(Step::fold))) {
    return std::nullopt;
  }
  const auto tiled = TiledCuts(traffic, card, forced).whole(turns);
  const bool prefers_held = !tiled || (traffic.is_backward() && !traffic.is_planar() &&
                                       tiled->cluster > kPortableCluster);
  return held && prefers_held ? held : tiled;
}

ImagePass split_pass(const ImageTraffic& traffic, Step step, const Card& card,
                     const Forced& forced) {
  require(forced.split != 0, "these groups must be split");
  if (const auto pass = HeldCuts(traffic, card, forced).split(step)) return *pass;
  require((step == Step::map ? forced.held_map : forced.held) != 1,
          "this piece cannot be held in registers");
  return TiledCuts(traffic, card, forced).split(step);
}

}  // namespace foldnorm::plan
