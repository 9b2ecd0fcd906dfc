// The figures beside the constants are from an H100.
#include "plan/image_norm.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "plan/image_pass.h"

namespace foldnorm::plan {
namespace {

constexpr int kThreads = 256;
// Fewer do not pay for a thread's terms and its part in the folds.
constexpr std::int64_t kElementsForThread = 64;
constexpr std::int64_t kBlockBytes = 32 << 10;
constexpr std::int64_t kLeastBlockBytes = 8 << 10;
constexpr std::int64_t kSplitTileBytes = 16 << 10;
constexpr int kSectorBytes = 32;
constexpr int kSplitRowBytes = 256;
// More additions to one float32 accumulator would cost accuracy.
constexpr std::int64_t kMostAdditions = 512;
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

class ImagePlanner {
 public:
  ImagePlanner(const ImageTraffic& traffic, const Card& card, const Forced& forced)
      : traffic_(traffic),
        problem_(traffic.problem),
        card_(card),
        forced_(forced),
        group_(traffic.group_channels()),
        channel_bytes_(problem_.positions * traffic.loaded_bytes()),
        all_bytes_(channel_bytes_ * problem_.channels * problem_.samples),
        // Small problems get small blocks, so that they reach every multiprocessor.
        block_bytes_(
            std::clamp(all_bytes_ / (2 * card.multiprocessors), kLeastBlockBytes, kBlockBytes)) {}

  // If a block or a cluster can take whole groups.
  [[nodiscard]] std::optional<ImagePass> whole(bool sums_parameters) const {
    if (forced_.split == 1 || joins_samples(problem_)) return std::nullopt;
    const int channels = forced_.channels.value_or(whole_layer());
    if (channels > most_channels(channels)) return std::nullopt;
    const std::int64_t layer_bytes = channels * channel_bytes_;
    const std::int64_t on_chip = card_.shared_bytes / 4;
    std::int64_t pieces = std::min<std::int64_t>(
        std::bit_ceil<std::uint64_t>(ceil_div(2 * layer_bytes, 3 * block_bytes_)),
        kPortableCluster);
    if (layer_bytes > pieces * on_chip) pieces = kMaxCluster;
    pieces = std::min<std::int64_t>(pieces, card_.max_cluster);
    // A piece's part of a plane should fill cache lines.
    if (traffic_.is_planar() && layer_bytes <= on_chip)
      pieces = std::min(pieces, ceil_div(problem_.positions, 128));
    pieces = forced_.pieces.value_or(static_cast<int>(pieces));

    // What does not stay on chip is read again, and must still be in L2.
    const std::int64_t piece_bytes = ceil_div(layer_bytes, pieces);
    const std::int64_t cached = card_.cache_bytes / (8 * card_.multiprocessors);
    if (piece_bytes > on_chip + cached && forced_.split != 0) return std::nullopt;
    const bool stays = piece_bytes <= on_chip + on_chip / 4;
    const std::int64_t tiles =
        forced_.rounds.value_or(stays ? 1 : static_cast<int>(ceil_div(piece_bytes, on_chip / 3)));
    ImageCut cut = cut_of(Step::whole, channels, ceil_div(problem_.positions, pieces * tiles));
    cut.piece_tiles = static_cast<int>(tiles);
    cut.stages = forced_.stages.value_or(3);
    if (sums_parameters && cut.tile_positions * tiles >= problem_.positions) cut.turns = turns();
    const ImagePass pass = image_pass(traffic_, cut);
    if (pass.shared_bytes > card_.shared_bytes || pass.cluster > card_.max_cluster)
      return std::nullopt;
    return pass;
  }

  [[nodiscard]] ImagePass split(Step step) const {
    require(forced_.split != 0, "these groups must be split");
    std::int64_t tile_bytes =
        forced_.tile ? *forced_.tile << 10 : std::min(kSplitTileBytes, block_bytes_);
    // Short segments take several times their size in shared memory.
    for (; tile_bytes > 0; tile_bytes /= 2) {
      const ImagePass pass = split_in_tiles(step, tile_bytes);
      if (pass.shared_bytes <= card_.shared_bytes) return pass;
    }
    throw std::invalid_argument("no such plan: the tiles do not fit in shared memory");
  }

 private:
  [[nodiscard]] ImagePass split_in_tiles(Step step, std::int64_t tile_bytes) const {
    const int channels = forced_.channels ? *forced_.channels : split_layer();
    const std::int64_t tiles = ceil_div(channels * channel_bytes_, tile_bytes);
    ImageCut cut = cut_of(step, channels, ceil_div(problem_.positions, tiles));
    cut.stages = forced_.stages.value_or(2);
    const std::int64_t for_each_block = all_bytes_ / tile_bytes / (16 * card_.multiprocessors);
    const std::int64_t wanted =
        step == Step::map ? forced_.waves.value_or(2)
                          : forced_.rounds.value_or(static_cast<int>(std::clamp<std::int64_t>(
                                for_each_block, 2, kMostAdditions / kElementsForThread)));
    const std::int64_t real_tiles = ceil_div(problem_.positions, cut.tile_positions);
    cut.piece_tiles = static_cast<int>(ceil_div(real_tiles, ceil_div(real_tiles, wanted)));
    return image_pass(traffic_, cut);
  }

  [[nodiscard]] int grain_of(int channels) const {
    return forced_.general == 1 ? 0 : traffic_.grain(channels);
  }

  [[nodiscard]] int most_channels(int channels) const {
    return kMaxImageThreads * kGrains[grain_of(channels)].channels;
  }

  // Channels-last rows should be whole sectors, two at least, and keep the widest grain.
  [[nodiscard]] bool reads_well(int channels) const {
    const int bytes = channels * size_of(problem_.input.dtype);
    return traffic_.is_planar() || channels == problem_.channels ||
           (bytes % kSectorBytes == 0 && bytes >= 2 * kSectorBytes);
  }

  // As many groups as fill a block, or else as few as read well.
  [[nodiscard]] int whole_layer() const {
    const int most = most_channels(problem_.channels);
    const auto suits = [&](int groups) { return reads_well(groups * group_); };
    const std::int64_t filling = std::min<std::int64_t>(block_bytes_ / channel_bytes_, most / 2);
    if (const int groups = largest_divisor(problem_.groups, filling / group_, suits))
      return groups * group_;
    for (int groups = 1; groups <= std::min(problem_.groups, most / group_); ++groups) {
      if (problem_.groups % groups == 0 && suits(groups)) return groups * group_;
    }
    return std::max(largest_divisor(problem_.groups, most / group_, [](int) { return true; }), 1) *
           group_;
  }

  [[nodiscard]] int split_layer() const {
    const std::int64_t filling = std::min(kSplitTileBytes, block_bytes_) / channel_bytes_;
    const std::int64_t most = std::clamp<std::int64_t>(
        filling, traffic_.is_planar() ? 1 : kSplitRowBytes / size_of(problem_.input.dtype),
        kThreads);
    const auto fits_groups = [&](int channels) {
      return channels % group_ == 0 || group_ % channels == 0;
    };
    const auto suits = [&](int channels) { return fits_groups(channels) && reads_well(channels); };
    if (const int channels = largest_divisor(problem_.channels, most, suits)) return channels;
    if (const int channels = largest_divisor(problem_.channels, kMaxImageThreads, suits))
      return channels;
    return largest_divisor(problem_.channels, kMaxImageThreads, fits_groups);
  }

  // For tiles of at least that many positions.
  [[nodiscard]] ImageCut cut_of(Step step, int channels, std::int64_t positions) const {
    const int grain = grain_of(channels);
    const int slots = channels / kGrains[grain].channels;
    require(slots > 0 && positions < 1 << 20, "the tiles do not fit in shared memory");
    const std::int64_t threads = forced_.threads.value_or(static_cast<int>(std::clamp<std::int64_t>(
        channels * positions * traffic_.loaded_bytes() / kElementsForThread, 2 * kWarp, kThreads)));
    const std::int64_t grains = ceil_div(positions, kGrains[grain].positions);
    int walkers = static_cast<int>(std::clamp<std::int64_t>(threads / slots, 1, grains));
    if (traffic_.is_planar()) {
      walkers = walkers >= kWarp ? walkers / kWarp * kWarp
                                 : static_cast<int>(std::bit_floor<unsigned>(walkers));
    }
    // Tiles of planes start on sectors. No walker of channels-last tiles waits for the others.
    const int multiple = traffic_.is_planar() ? kSectorBytes / 2 : walkers;
    return {step, grain, channels, walkers,
            static_cast<int>(std::min(round_up(positions, multiple), problem_.positions))};
  }

  // Partial gradients take at most half the input's size, or 2 MiB.
  [[nodiscard]] int turns() const {
    const std::int64_t room = std::max<std::int64_t>(all_bytes_ / 4, 2 << 20);
    return forced_.turns.value_or(
        static_cast<int>(ceil_div(problem_.samples * problem_.channels * kStatisticBytes, room)));
  }

  const ImageTraffic& traffic_;
  const ImageNorm& problem_;
  const Card& card_;
  const Forced& forced_;
  int group_;
  std::int64_t channel_bytes_;  // that are loaded, in one sample
  std::int64_t all_bytes_;
  std::int64_t block_bytes_;
};

}  // namespace

ImagePlan make_plan(const ImageNormForward& args, const Card& card, const Forced& forced) {
  const ImageNorm& problem = args.problem;
  const ImageTraffic traffic = {problem, {}, as_const(args.output)};
  const ImagePlanner planner(traffic, card, forced);
  if (!has_statistics(problem)) return {.map = planner.split(Step::map)};
  if (const auto whole = planner.whole(false)) return {.first = whole};

  const ImagePass fold = planner.split(Step::fold);
  const std::int64_t pieces = fold.tiling.pieces;
  const int segments = fold.tiling.layers * fold.tiling.by_group.count;
  return {.first = fold,
          .merge = {merge_job(problem.samples, problem.groups, pieces, segments / problem.groups),
                    joins_samples(problem) ? merge_job(1, segments, problem.samples * pieces, 1)
                                           : MergeJob{}},
          .map = planner.split(Step::map),
          .overlaps_launches = card.overlaps_launches,
          .partials_bytes =
              static_cast<std::size_t>(problem.samples * pieces * segments * kStatisticBytes)};
}

ImagePlan make_plan(const ImageNormBackward& args, const Card& card, const Forced& forced) {
  const ImageNorm& problem = args.problem;
  const ImageTraffic traffic = {problem, args.grad_output, as_const(args.grad_input)};
  const ImagePlanner planner(traffic, card, forced);
  const bool for_parameters = wants_parameter_gradients(args);
  ImagePlan plan = {.first = planner.whole(for_parameters),
                    .overlaps_launches = card.overlaps_launches};
  if (plan.first && !for_parameters) return plan;
  if (!plan.first) {
    plan.first = planner.split(Step::fold);
    if (args.grad_input.data != nullptr) {
      plan.map = planner.split(Step::map);
      plan.totals_bytes = (problem.samples * problem.groups + problem.channels) * kStatisticBytes;
    }
  }
  const ImageTiling& tiling = plan.first->tiling;
  const std::int64_t depth = ceil_div(problem.samples, tiling.turns) * tiling.pieces;
  plan.merge = {
      plan.map ? merge_job(problem.samples, problem.groups, tiling.pieces, tiling.group_channels)
               : MergeJob{},
      for_parameters || joins_samples(problem) ? merge_job(1, problem.channels, depth, 1)
                                               : MergeJob{}};
  plan.partials_bytes = depth * problem.channels * kStatisticBytes;
  return plan;
}

std::string describe(const ImagePlan& plan) {
  const ImagePass& pass = plan.first ? *plan.first : plan.map.value();
  const ImageTiling& tiling = pass.tiling;
  const Grain grain = kGrains[pass.grain];
  const char* result = "direct";
  if (const int room = (plan.map ? *plan.map : pass).tiling.rooms.result;
      room != ImageRooms::kUnstaged) {
    result = room == ImageRooms::kInPlace ? "in-place" : "staged";
  }
  return "image grain=" + std::to_string(grain.channels) + "x" + std::to_string(grain.positions) +
         " split=" + (tiling.step == Step::whole ? "0" : "1") +
         " channels=" + std::to_string(tiling.channels) +
         " threads=" + std::to_string(pass.threads) +
         " positions=" + std::to_string(tiling.tile_positions) +
         " rounds=" + std::to_string(tiling.piece_tiles) +
         " stages=" + std::to_string(tiling.stages) + " pieces=" + std::to_string(tiling.pieces) +
         " turns=" + std::to_string(tiling.turns) +
         (plan.map ? " waves=" + std::to_string(plan.map->tiling.piece_tiles) : "") +
         " result=" + result;
}

}  // namespace foldnorm::plan
