// The tiled skeleton: a block moves a tile between global and shared memory in aligned packs, so
// that its threads can then take the elements in any order. common/plan/tile.h has the terms.
#pragma once

#include "common/cuda/async_copy.cuh"
#include "common/cuda/unrolled.cuh"
#include "common/plan/tile.h"

namespace foldnorm::cuda {

using plan::TileLayout;

__device__ __forceinline__ char* from_shared_address(unsigned address) {
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// In bytes from the start of the operand.
__device__ __forceinline__ std::int64_t tile_offset(const TileLayout& layout, std::int64_t sample,
                                                    std::int64_t first_item) {
  return sample * layout.sample_stride + first_item * layout.item_stride;
}

class Tile {
 public:
  // `room` is an aligned address in shared memory, with the layout's shared_bytes.
  __device__ __forceinline__ Tile(const TileLayout& layout, unsigned room, std::int64_t offset)
      : layout_(layout),
        global_(layout.begin + offset),
        shared_(computed_once(room + misalignment(global_))) {}

  [[nodiscard]] __device__ __forceinline__ unsigned address(int item, int depth) const {
    return shared_ + item * layout_.item_step + depth * layout_.depth_step;
  }

  [[nodiscard]] __device__ __forceinline__ char* at(int item, int depth) const {
    return from_shared_address(address(item, depth));
  }

  [[nodiscard]] __device__ __forceinline__ int item_step() const { return layout_.item_step; }
  [[nodiscard]] __device__ __forceinline__ int depth_step() const { return layout_.depth_step; }

  // Where the tile starts, for a layout that was made from writable memory.
  [[nodiscard]] __device__ __forceinline__ char* global() const {
    return const_cast<char*>(global_);
  }

  // The tile is there once every thread has waited for its copies, and then at a barrier.
  __device__ __forceinline__ void start_loading(int items) const {
    if (layout_.slack == 0 && global_ < layout_.inner_end) [[likely]] {
      for_each_pack(items, [](unsigned to, const char* from, int /*column*/) {
        copy_async(from_shared_address(to), from);
      });
    } else if (global_ >= layout_.first_inner && global_ < layout_.inner_end) {
      for_each_pack(items, [](unsigned to, const char* from, int /*column*/) {
        copy_async(from_shared_address(to & ~(kPackBytes - 1U)), from - misalignment(from));
      });
    } else {
      for_each_edge(items, [&](char* to, const char* from, int first, int end) {
        if (from >= layout_.begin && from + kPackBytes <= layout_.end) return copy_async(to, from);
#pragma unroll 1
        for (int i = max(first, 0); i < min(end, kPackBytes); ++i) to[i] = from[i];
      });
    }
  }

  // Of a layout that was made from writable memory, with elements of two bytes or more.
  __device__ __forceinline__ void store(int items) const {
    using Halves = Pack<DType::bfloat16>;
    if (layout_.slack == 0 && length(items) % kPackBytes == 0) [[likely]] {
      return for_each_pack(items, [](unsigned from, const char* to, int /*column*/) {
        Halves::load(from_shared_address(from)).store_global(const_cast<char*>(to));
      });
    }
    for_each_edge(items, [](const char* from, const char* global, int first, int end) {
      char* to = const_cast<char*>(global);
      if (first <= 0 && end >= kPackBytes) return Halves::load(from).store_global(to);
      const Halves halves = Halves::load(from);
      const unsigned inside = (1U << min(max(end, 0), kPackBytes)) - (1U << max(first, 0));
      unrolled<kPackBytes / 2>([&](int i) {
        if ((inside >> 2 * i & 1U) != 0) halves.store_element(to, i);
      });
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int length(int items) const {
    return layout_.bytes + items * layout_.item_bytes;
  }

  // Calls visit(shared, global, column) for this thread's share of the packs that the tile may
  // touch. Both addresses are `column` bytes into a segment, and so not always aligned.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(int items, Visit visit) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int segments = layout_.segments + items * layout_.item_segments;
    const int end = length(items) + layout_.slack;
    if (layout_.segments_in_pass == 0) {  // all threads go along one segment
      const int step = computed_once(blockDim.x * blockDim.y * kPackBytes);
#pragma unroll 1
      for (int segment = 0; segment < segments; ++segment) {
        const unsigned shared = computed_once(shared_ + segment * layout_.pitch);
        const char* global = computed_once(global_ + segment * layout_.segment_stride);
#pragma unroll 1
        for (unsigned column = thread * kPackBytes; column < end; column += step)
          visit(shared + column, global + column, column);
      }
      return;
    }
    int segment = __umulhi(2 * thread, layout_.packs_inverse);
    const int column = (thread - segment * layout_.packs) * kPackBytes;
    if (segment >= layout_.segments_in_pass || column >= end) return;
    unsigned shared = shared_ + segment * layout_.pitch + column;
    const char* global = global_ + segment * layout_.segment_stride + column;
#pragma unroll 1
    for (; segment < segments; segment += layout_.segments_in_pass) {
      visit(shared, global, column);
      shared += layout_.pass_pitch;
      global = computed_once(global + layout_.pass_stride);
    }
  }

  // The same with aligned addresses: visit(shared, global, first, end), where the segment has the
  // bytes from `first` to `end`, counted from the start of the pack.
  template <class Visit>
  __device__ __forceinline__ void for_each_edge(int items, Visit visit) const {
    for_each_pack(items, [&](unsigned shared, const char* global, int column) {
      const int phase = misalignment(global);
      visit(from_shared_address(shared - phase), global - phase, phase - column,
            phase - column + length(items));
    });
  }

  const TileLayout& layout_;
  const char* global_;
  unsigned shared_;
};

}  // namespace foldnorm::cuda
