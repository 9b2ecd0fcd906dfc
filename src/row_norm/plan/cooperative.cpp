// The figures beside the constants are from an H100.
#include "row_norm/plan/cooperative.h"

#include <algorithm>

#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Narrower rows fit in a cluster, or are read twice from L2 on a card without clusters.
constexpr std::int64_t kLeastRowPacks = std::int64_t{kMaxCluster} * 4 * 512;
static_assert(kLeastRowPacks * pack_elements(DType::float32) >= kMostWidthWithoutGridReduction);
// With room for fewer, the grid reduction would be too large a share of each turn.
constexpr int kLeastRoomInPacks = 8;
// None leaves memory idle, and of more, some are pushed out of L2 again: up to 10% either way.
constexpr int kPacksAhead = 8;

}  // namespace

std::optional<RowPass> plan_cooperative(const RowNormForward& args, const Card& card,
                                        const RowForced& forced) {
  const int pack = pack_elements(args.input.dtype);
  const std::int64_t row_packs = args.width / pack;
  Geometry geometry = {.threads = kCooperativeForward.max_threads, .reduces_in_grid = true};
  const int parameter_bytes = pack * size_of(parameter_dtype(args));
  const auto shared_bytes = [&](int packs) {
    const int bytes = packs * parameter_bytes;
    return geometry.fold_bytes() +
           geometry.threads * (bytes + std::max(bytes - kCooperativeBiasBytes, 0));
  };
  int room = kCooperativeForward.holds;
  while (room > 1 && shared_bytes(room) > card.shared_bytes) --room;
  room = std::min(room, forced.packs.value_or(room));

  const std::int64_t rows_at_once =
      card.sms / std::max<std::int64_t>(ceil_div(row_packs, room * geometry.threads), 1);
  // In a single turn, reads and writes do not overlap, and a second read would come from L2.
  const bool is_wanted =
      row_packs > kLeastRowPacks && room >= kLeastRoomInPacks && args.rows > rows_at_once;
  if (!card.runs_grid_at_once || rows_at_once == 0 || args.rows == 0 ||
      forced.grid_reduction.value_or(is_wanted ? 1 : 0) == 0) {
    return std::nullopt;
  }

  // The fewest turns, and then the smallest pieces that take no more.
  const std::int64_t turns =
      ceil_div(args.rows, std::min<std::int64_t>(rows_at_once, forced.row_blocks.value_or(65535)));
  geometry.row_blocks = ceil_div(args.rows, turns);
  const std::int64_t threads = card.sms / geometry.row_blocks * geometry.threads;
  geometry.packs = forced.packs ? room : static_cast<int>(ceil_div(row_packs, threads));
  geometry.pieces = static_cast<int>(ceil_div(row_packs, geometry.packs * geometry.threads));
  check(geometry, kCooperativeForward.max_threads, card);
  return RowPass{.skeleton = Skeleton::cooperative,
                 .pack = pack,
                 .geometry = geometry,
                 .shared_bytes = shared_bytes(geometry.packs),
                 .packs_ahead = forced.ahead.value_or(kPacksAhead)};
}

}  // namespace foldnorm::plan
