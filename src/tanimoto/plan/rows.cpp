#include "tanimoto/plan/rows.h"

#include <algorithm>
#include <bit>
#include <span>

#include "tanimoto/plan/forced.h"

namespace foldnorm::plan {
namespace {

// The figures beside the constants are from an H100.
constexpr int kLongRowPacks = 4;
constexpr int kLongRowThreads = 256;
// More sweeps into one float32 accumulator would cost accuracy.
constexpr std::int64_t kMostSweeps = 32;
// Fewer lanes on a row would each take part of a 128-byte line.
constexpr std::int64_t kLanesForLines = 8;
// In longer rows the ragged ends are too small a share to matter. They cost a store more than a
// load.
constexpr std::int64_t kMostRaggedBytesForward = 1536;
constexpr std::int64_t kMostRaggedBytesBackward = 8448;
// Longer rows would leave room for too few blocks.
constexpr std::int64_t kMostTiledBytes = 16384;
constexpr std::int64_t kTiledBytesForThread = 48;
constexpr int kSharedTileThreads = 128;

struct Sharing {
  int packs;
  int threads;
  std::int64_t pieces = 1;
  bool split = true;
};

Sharing share_short_rows(std::int64_t row_packs, int most_packs, std::int64_t least_threads,
                         int most_threads) {
  const int threads = team_of(std::clamp<std::int64_t>(
      ceil_div(row_packs, most_packs), std::min(row_packs, least_threads), most_threads));
  const std::int64_t packs = std::min<std::int64_t>(ceil_div(row_packs, threads), most_packs);
  return {static_cast<int>(std::bit_ceil(static_cast<unsigned>(packs))), threads};
}

Sharing share_forward(std::int64_t rows, std::int64_t row_packs, const Card& card) {
  const std::int64_t sweeps = ceil_div(row_packs, kLongRowPacks * kLongRowThreads);
  if (sweeps == 1)
    return share_short_rows(row_packs, row_packs <= kWarp ? 2 : kLongRowPacks, kLanesForLines,
                            kLongRowThreads);

  // A second kernel costs 1.3 µs. Rows that fill the card avoid it if they all run at once, or are
  // short enough that the last wave does not matter.
  const std::int64_t sms = card.sms;
  if (10 * rows >= 9 * sms) {
    if (rows <= 2 * sms && sweeps <= 2 * kMostSweeps) return {kLongRowPacks, 2 * kLongRowThreads};
    if (sweeps <= (rows <= 4 * sms ? kMostSweeps : 4)) return {kLongRowPacks, kLongRowThreads};
  }
  // So does a cluster, if all run at once and finish in a sweep or two.
  const std::int64_t cluster = std::min<std::int64_t>(sweeps, card.max_cluster);
  if (sweeps <= 2 * cluster && rows * cluster <= 4 * sms)
    return {kLongRowPacks, kLongRowThreads, cluster, false};
  // Otherwise pieces of one sweep, which read memory in order, unless they are too many to merge.
  return {kLongRowPacks, kLongRowThreads,
          std::max(ceil_div(sweeps, 4), std::min<std::int64_t>(sweeps, 4096))};
}

TanimotoPlan lay_out(std::int64_t rows, std::int64_t width, DType dtype, int packs, int threads,
                     std::int64_t pieces, const TanimotoForced& forced) {
  const auto* variant = std::ranges::find(kStreamedPacks, packs);
  require(variant != kStreamedPacks.end(), "no kernel has that many packs in flight");
  // Pieces start a whole number of a warp's accesses apart, which keeps those on cache lines.
  const std::int64_t piece_width =
      round_up(ceil_div(std::max<std::int64_t>(width, 1), pieces), kWarp * pack_elements(dtype));
  require(piece_width < (1 << 28), "a piece is too long");
  const int teams = forced.teams.value_or(teams_in_block(threads, 128, rows));
  return {.geometry = {.packs = packs,
                       .threads = threads,
                       .teams = teams,
                       .pieces = static_cast<int>(
                           std::max<std::int64_t>(ceil_div(width, piece_width), 1)),
                       .row_blocks = ceil_div(rows, teams)},
          .piece_width = static_cast<int>(piece_width),
          .variant = static_cast<int>(variant - kStreamedPacks.begin())};
}

// Streaming takes a row's ragged ends element by element, and all of it if the operands are not
// equally far from alignment. Tiles take whole packs whatever the rows' bounds.
bool prefers_tiles(std::int64_t width, std::span<const ConstRows> operands) {
  const ConstRows& x = operands.front();
  const int size = size_of(x.dtype);
  const auto out_of_step = [&](const ConstRows& other) {
    const std::int64_t gap =
        static_cast<const char*>(other.data) - static_cast<const char*>(x.data);
    return other.data != nullptr && (gap | (other.stride - x.stride) * size) % kPackBytes != 0;
  };
  if (std::ranges::any_of(operands, out_of_step)) return true;
  const bool writes = operands[2].data != nullptr || operands[3].data != nullptr;
  return width * size <= (writes ? kMostRaggedBytesBackward : kMostRaggedBytesForward) &&
         (width * size % kPackBytes != 0 || !starts_aligned(x));
}

// The operands are x, y and the two gradients.
std::optional<TanimotoPlan> plan_tiles(std::int64_t rows, std::int64_t width,
                                       const std::array<ConstRows, 4>& operands, const Card& card,
                                       const TanimotoForced& forced) {
  const int size = size_of(operands[0].dtype);
  const auto has_one_stride = [](const ConstRows& each) {
    return each.group_rows == 0 && each.stride >= 0;
  };
  const bool possible =
      width > 0 && width * size <= kMostTiledBytes && std::ranges::all_of(operands, has_one_stride);
  require(possible || forced.tiled != 1, "these rows cannot be tiled");
  if (!possible || !(forced.tiled ? *forced.tiled == 1 : prefers_tiles(width, operands)))
    return std::nullopt;

  const std::int64_t rows_for_block = ceil_div(rows, card.sms);
  int threads = static_cast<int>(std::min<unsigned>(
      std::bit_ceil<unsigned>(ceil_div(width * size, kTiledBytesForThread)), kSharedTileThreads));
  int block_threads = kSharedTileThreads;
  // Every block loads a query again, so several rows should share it.
  if ((operands[0].stride == 0 || operands[1].stride == 0) && operands[2].data == nullptr &&
      operands[3].data == nullptr && threads >= kWarp / 2) {
    const auto sharing = static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(
        std::min(rows_for_block, 2 * kMostTiledBytes / (width * size)), 1, 8)));
    block_threads = 2 * kSharedTileThreads;
    threads = std::min(threads, block_threads / sharing);
  }
  threads = forced.threads.value_or(threads);
  const int teams = forced.teams.value_or(teams_in_block(threads, block_threads, rows_for_block));
  const auto tile = [&](const ConstRows& each) {
    if (each.data == nullptr) return TileLayout{};
    return lay_out_tile({each.data, size, rows, each.stride, static_cast<int>(width), 1}, teams,
                        threads, threads * teams);
  };
  TanimotoPlan plan = {
      .geometry = {.threads = threads, .teams = teams, .row_blocks = ceil_div(rows, teams)},
      .tiles = {{tile(operands[0]), tile(operands[1]), tile(operands[2]), tile(operands[3])}},
      .piece_width = static_cast<int>(width),
      .overlaps_launches = card.overlaps_launches};
  const int gap = plan.tiles->x.item_step % kAllBanks;
  if (threads < kWarp / 2 && std::min(gap, kAllBanks - gap) < threads * size && width > kWarp / 2)
    plan.tiles->skew = 2 * threads;
  check(plan.geometry, kMaxStreamedThreads, card);
  if (plan.tiles->shared_bytes() + plan.geometry.fold_bytes() <= card.shared_bytes) return plan;
  require(forced.tiled != 1, "the tiles do not fit in shared memory");
  return std::nullopt;
}

}  // namespace

TanimotoPlan make_plan(const TanimotoForward& args, const Card& card,
                       const TanimotoForced& forced) {
  if (const auto tiled = plan_tiles(args.rows, args.width, {args.x, args.y}, card, forced))
    return *tiled;
  // Whole ones: the ragged ends are taken apart from them.
  const std::int64_t row_packs =
      std::max<std::int64_t>(1, args.width / pack_elements(args.x.dtype));
  const Sharing sharing = share_forward(args.rows, row_packs, card);
  TanimotoPlan plan =
      lay_out(args.rows, args.width, args.x.dtype, forced.packs.value_or(sharing.packs),
              forced.threads.value_or(sharing.threads),
              forced.pieces ? *forced.pieces : sharing.pieces, forced);
  Geometry& geometry = plan.geometry;
  if (forced.split.value_or(sharing.split ? 1 : 0) == 0) geometry.cluster = geometry.pieces;
  check(geometry, kMaxStreamedThreads, card);
  plan.overlaps_launches = card.overlaps_launches;
  if (geometry.split()) plan.partials_bytes = args.rows * geometry.pieces * kStatisticBytes;
  return plan;
}

TanimotoPlan make_plan(const TanimotoBackward& args, const Card& card,
                       const TanimotoForced& forced) {
  if (auto tiled = plan_tiles(args.rows, args.width,
                              {args.x, args.y, as_const(args.grad_x), as_const(args.grad_y)}, card,
                              forced)) {
    tiled->reversed = forced.reversed.value_or(1) != 0;
    return *tiled;
  }
  const std::int64_t row_packs = ceil_div(args.width, pack_elements(args.x.dtype));
  const Sharing sharing = share_short_rows(row_packs, 2, kLanesForLines / 2, 128);
  const int packs = forced.packs.value_or(sharing.packs);
  const int threads = forced.threads.value_or(sharing.threads);
  const std::int64_t pieces = forced.pieces.value_or(ceil_div(row_packs, threads * packs));
  TanimotoPlan plan = lay_out(args.rows, args.width, args.x.dtype, packs, threads, pieces, forced);
  check(plan.geometry, kMaxStreamedThreads, card);
  plan.reversed = forced.reversed.value_or(1) != 0;
  plan.overlaps_launches = card.overlaps_launches;
  return plan;
}

std::string describe(const TanimotoPlan& plan) {
  return (plan.tiles ? "tiled " : "streamed ") + describe(plan.geometry) +
         (plan.reversed ? " reversed=1" : "");
}

}  // namespace foldnorm::plan
