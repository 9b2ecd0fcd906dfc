#include "image_norm/plan/pass.h"

#include <algorithm>
#include <limits>

namespace foldnorm::plan {
namespace {

TileLayout tile_of(const ImageNorm& problem, const ConstVolume& volume, const ImagePass& pass) {
  if (volume.data == nullptr) return {};
  const ImageTiling& tiling = pass.tiling;
  const int along = static_cast<int>(tiling.walkers) * kGrains[pass.grain].positions;
  return lay_out_tile({volume.data, size_of(volume.dtype), problem.positions, volume.strides[2],
                       static_cast<int>(tiling.channels), volume.strides[1], problem.samples,
                       volume.strides[0], static_cast<int>(tiling.layers)},
                      static_cast<int>(tiling.tile_positions), std::max(kWarp / along, 1),
                      pass.threads);
}

bool starts_on_four(const ConstVector& vector) {
  return reinterpret_cast<std::intptr_t>(vector.data) / size_of(vector.dtype) % 4 == 0;
}

bool starts_on_four(const ConstRows& side) {
  return starts_on_four(in_sample(side, 0)) && side.stride % 4 == 0;
}

bool lies_like(const ConstVolume& a, const ConstVolume& b) {
  const auto gap = static_cast<const char*>(a.data) - static_cast<const char*>(b.data);
  return size_of(a.dtype) == size_of(b.dtype) && a.strides == b.strides && gap % kPackBytes == 0;
}

void share_tables(const ImageTraffic& traffic, ImagePass& pass) {
  ImageTiling& tiling = pass.tiling;
  const int in_slot = kGrains[pass.grain].channels;
  const int span = std::min<int>(tiling.channels, traffic.group_channels());
  tiling.merges_slot = !traffic.is_backward() && span % in_slot == 0;
  const int merged = tiling.merges_slot ? in_slot : 1;
  const int run = tiling.slots_first ? in_slot / merged * tiling.walkers : 1;
  const int groups = static_cast<int>(tiling.channels) / span;
  const int warps = pass.threads / kWarp;
  // TeamFold needs the threads that hold nothing to come last.
  tiling.is_one_team = pass.holds && tiling.step == Step::whole && groups == 1 &&
                       warps * pass.cluster <= 2 * kWarp &&
                       tiling.last_positions >= tiling.walkers * kGrains[pass.grain].positions;
  // A cluster's mail is folded anyway, so warps to spare each take a part of a group.
  int parts = pass.cluster > 1 ? std::max(std::min(warps / groups, kWarp / pass.cluster), 1) : 1;
  while (span / merged % parts != 0) --parts;
  tiling.by_group =
      Segments::of(groups * parts, span / merged / parts * tiling.walkers, run, pass.threads);
  tiling.by_channel = Segments::of(tiling.channels, tiling.walkers, run, pass.threads);
  tiling.mail = Segments::of(groups, parts * pass.cluster, 1, pass.threads);
}

void share_rooms(const ImageTraffic& traffic, ImagePass& pass) {
  ImageTiling& tiling = pass.tiling;
  ImageRooms& rooms = tiling.rooms;
  const int stages_bytes = pass.streams  ? 0
                           : !pass.holds ? static_cast<int>(tiling.stages) * tiling.stage_bytes()
                           : traffic.is_backward() ? pass.threads * kRegisterTileGrains * kPackBytes
                                                   : 0;
  rooms.result = ImageRooms::kUnstaged;
  if (tiling.step == Step::fold) {  // the table reuses the stages
    pass.shared_bytes = std::max(stages_bytes, tiling.by_group.bytes());
    return;
  }
  if (tiling.step == Step::whole) {
    rooms.totals = pass.cluster > 1 ? kPackBytes + tiling.mail.bytes() : 0;
    if (tiling.is_one_team)
      rooms.totals = Geometry{.threads = pass.threads, .cluster = pass.cluster}.fold_bytes();
    rooms.table = rooms.totals + tiling.by_group.count * kStatisticBytes;
    rooms.stages = rooms.table + tiling.by_group.bytes();
  }
  pass.shared_bytes = rooms.stages + stages_bytes;

  // Stores from registers must fill cache lines, or those of a whole layer.
  const Grain grain = kGrains[pass.grain];
  const int adjacent = tiling.walkers * grain.positions * size_of(traffic.result.dtype);
  if (traffic.result.data == nullptr || pass.holds || pass.streams || grain.channels > 1 ||
      (grain.positions > 1 && adjacent >= kLineBytes)) {
    return;
  }
  if (lies_like(traffic.problem.input, traffic.result)) {
    rooms.result = ImageRooms::kInPlace;
  } else {
    rooms.result = pass.shared_bytes;
    pass.shared_bytes += tiling.result.shared_bytes;
  }
}

}  // namespace

int ImageTraffic::grain(int channels) const {
  const int dimension = is_planar() ? 2 : 1;
  const bool takes_fours =
      (is_planar() ? problem.positions : channels) % 4 == 0 &&
      has_aligned_fours(problem.input, dimension) && has_aligned_fours(incoming, dimension) &&
      has_aligned_fours(result, dimension) && has_aligned_fours(kept, dimension);
  if (!takes_fours || is_planar()) return takes_fours ? 1 : 0;
  const auto start_on_four = [](const auto&... each) { return (starts_on_four(each) && ...); };
  return start_on_four(problem.weight, problem.bias, problem.v, problem.input_bias, problem.scale,
                       problem.shift)
             ? 2
             : 0;
}

bool ImageTraffic::is_uniform() const {
  const ConstVolume& input = problem.input;
  const auto is_alike = [&](const ConstVolume& other) {
    return other.data == nullptr || (other.dtype == input.dtype && other.strides == input.strides);
  };
  return is_alike(incoming) && is_alike(result) &&
         input.strides[2] * kMaxImageThreads * kPackBytes <= std::numeric_limits<int>::max();
}

ImagePass image_pass(const ImageTraffic& traffic, const ImageCut& cut) {
  const ImageNorm& problem = traffic.problem;
  const Grain grain = kGrains[cut.grain];
  const int group = traffic.group_channels();
  require(problem.channels % cut.channels == 0 &&
              (cut.channels % group == 0 || (group % cut.channels == 0 && cut.step != Step::whole)),
          "a layer is whole groups, or an equal part of one that is split");
  require(cut.tile_positions % grain.positions == 0, "a tile is whole grains");
  const std::int64_t tiles = ceil_div(problem.positions, cut.tile_positions);
  const std::int64_t pieces = ceil_div(tiles, cut.piece_tiles);
  const int layers = problem.channels / cut.channels;
  const std::int64_t blocks = ceil_div(problem.samples, cut.turns) * layers * pieces;
  require(std::max({tiles, blocks, problem.samples}) <= std::numeric_limits<std::int32_t>::max(),
          "too many blocks for one grid");

  const int slots = cut.channels / grain.channels;
  ImagePass pass = {.grain = cut.grain,
                    .holds = cut.holds,
                    .streams = cut.streams,
                    .threads = round_up(slots * cut.walkers, kWarp),
                    .cluster = cut.step == Step::whole ? static_cast<int>(pieces) : 1,
                    .blocks = static_cast<unsigned>(blocks)};
  ImageTiling& tiling = pass.tiling;
  tiling.step = cut.step;
  // A map of its own starts on what the fold read last, and so does a backward pass.
  tiling.reversed = (cut.step == Step::map) != traffic.is_backward() && pass.cluster == 1;
  tiling.slots_first = !traffic.is_planar();
  tiling.channels = cut.channels;
  tiling.layers = layers;
  tiling.slots = slots;
  tiling.walkers = cut.walkers;
  tiling.pieces = pieces;
  tiling.turns = cut.turns;
  tiling.by_pieces = Divisor(pieces);
  tiling.by_layers = Divisor(layers);
  tiling.by_walkers = Divisor(cut.walkers);
  tiling.inner = tiling.slots_first ? Divisor(slots) : tiling.by_walkers;
  tiling.by_group_channels = Divisor(group);
  tiling.tile_positions = cut.tile_positions;
  tiling.last_positions = problem.positions - (tiles - 1) * cut.tile_positions;
  tiling.tiles = tiles;
  tiling.piece_tiles = cut.piece_tiles;
  tiling.stages = std::min(cut.stages, cut.piece_tiles);
  require(pass.threads <= kMaxImageThreads, "too many threads for this kernel");
  require(cut.turns == 1 || (cut.step == Step::whole && pieces == 1),
          "only a block that has all positions takes turns");
  if (cut.holds) {
    const int step = cut.walkers * grain.positions;
    require(cut.tile_positions <= kRegisterTileGrains * step,
            "too many grains for a thread's registers");
    tiling.register_tile_step =
        static_cast<int>(step * problem.input.strides[2] * size_of(problem.input.dtype));
  } else if (!cut.streams) {
    tiling.input = tile_of(problem, problem.input, pass);
    tiling.incoming = tile_of(problem, traffic.incoming, pass);
    tiling.result = tile_of(problem, traffic.result, pass);
  }
  share_tables(traffic, pass);
  share_rooms(traffic, pass);
  return pass;
}

}  // namespace foldnorm::plan
