#include "common/plan/tile.h"

#include <algorithm>

namespace foldnorm::plan {
namespace {

// The least pitch from `bytes` up that is `remainder` modulo `modulus`.
int pitch_of(int bytes, std::int64_t remainder, int modulus) {
  return bytes + static_cast<int>(((remainder - bytes) % modulus + modulus) % modulus);
}

}  // namespace

TileLayout lay_out_tile(const TiledOperand& operand, int items, int lanes, int block_threads) {
  const int size = operand.size;
  const int whole_item = operand.depth * size;
  const std::int64_t depth_stride = operand.depth > 1 ? operand.depth_stride * size : size;
  TileLayout layout = {.begin = static_cast<const char*>(operand.data),
                       .sample_stride = operand.samples > 1 ? operand.sample_stride * size : 0,
                       .item_stride = operand.items > 1      ? operand.item_stride * size
                                      : depth_stride == size ? whole_item
                                                             : size,
                       .layer_stride = operand.layers > 1 ? whole_item * operand.depth_stride : 0};
  layout.end = layout.begin + (operand.samples - 1) * layout.sample_stride +
               (operand.layers - 1) * layout.layer_stride +
               (operand.items - 1) * layout.item_stride + (operand.depth - 1) * depth_stride + size;

  const bool is_planar = depth_stride != size;
  // Items an even number of packs apart would share few banks, so those get a pitch of their own.
  const bool is_one_run = layout.item_stride == 0 ||
                          (layout.item_stride == whole_item && whole_item % (2 * kPackBytes) != 0);
  // Whole planes that follow each other need no ragged ends of their own.
  const bool is_one_stack = is_planar && items == operand.items &&
                            depth_stride == operand.items * size && depth_stride % kPackBytes != 0;
  if (is_one_stack) {
    layout.segments = 1;
    layout.bytes = static_cast<int>(operand.depth * depth_stride);
  } else if (is_planar) {
    layout.segments = operand.depth;
    layout.item_bytes = size;
    layout.segment_stride = depth_stride;
  } else if (is_one_run) {
    layout.segments = 1;
    (layout.item_stride == 0 ? layout.bytes : layout.item_bytes) = whole_item;
  } else {
    layout.item_segments = 1;
    layout.bytes = whole_item;
    layout.segment_stride = layout.item_stride;
  }

  const bool is_aligned =
      (reinterpret_cast<std::intptr_t>(operand.data) | layout.sample_stride | layout.layer_stride |
       layout.segment_stride | (is_one_stack ? 0 : items * layout.item_stride)) %
          kPackBytes ==
      0;
  layout.slack = is_aligned ? 0 : kPackBytes - size;
  layout.packs = ceil_div(layout.bytes + items * layout.item_bytes + layout.slack, kPackBytes);
  layout.packs_inverse = ceil_div(1U << 31, layout.packs);
  layout.segments_in_pass = block_threads / layout.packs;
  const int padded = layout.packs * kPackBytes;
  const int phase = static_cast<int>(layout.segment_stride % kPackBytes);
  if (is_planar && !is_one_stack) {
    // A warp reads a run of items from each of `lanes` segments, which then follow each other
    // through the banks.
    const int run = round_up(kWarp / lanes * size, kPackBytes);
    layout.pitch = lanes == 1 ? pitch_of(padded, phase, kPackBytes)
                              : pitch_of(padded, run + phase, std::min(2 * run, kAllBanks));
  } else if (!is_planar && !is_one_run) {
    layout.pitch = pitch_of(padded, kPackBytes + phase, 2 * kPackBytes);
  }
  layout.pass_pitch = layout.segments_in_pass * layout.pitch;
  layout.pass_stride = layout.segments_in_pass * layout.segment_stride;
  layout.item_step = is_planar ? size : is_one_run ? layout.item_bytes : layout.pitch;
  layout.depth_step = is_one_stack ? static_cast<int>(depth_stride)
                      : is_planar  ? layout.pitch
                                   : size;

  const int last_segment = layout.segments + items * layout.item_segments - 1;
  layout.shared_bytes =
      (layout.slack + last_segment * layout.pitch) / kPackBytes * kPackBytes + padded;
  const std::int64_t span = last_segment * layout.segment_stride + padded;
  const std::int64_t whole = layout.end - layout.begin;
  layout.first_inner = layout.begin + std::min<std::int64_t>(layout.slack, whole);
  layout.inner_end = layout.begin + std::max<std::int64_t>(whole - span + 1, 0);
  return layout;
}

bool has_aligned_fours(const ConstVolume& volume, int dimension) {
  const auto start = reinterpret_cast<std::intptr_t>(volume.data) / size_of(volume.dtype);
  return volume.data == nullptr ||
         (volume.strides[dimension] == 1 &&
          (start | volume.strides[0] | volume.strides[3 - dimension]) % 4 == 0);
}

}  // namespace foldnorm::plan
