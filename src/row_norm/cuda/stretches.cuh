// Moves rows of any alignment between global and shared memory in aligned packs.
//
// A *stretch* is the adjacent elements that a warp holds of one row, or of all its short rows if
// the staging is flat. In shared memory it lies as far into a pack as it does in global memory.
#pragma once

#include "common/cuda/async_copy.cuh"
#include "common/cuda/launch.cuh"
#include "row_norm/cuda/slice.cuh"
#include "row_norm/plan/plan.h"

namespace foldnorm::cuda {

template <class Slice>
class Stretches {
 public:
  __device__ __forceinline__ Stretches(const Slice& slice, const plan::RowPass& pass,
                                       std::int64_t rows, std::int64_t width)
      : slice_(slice), staging_(pass.staging), rows_(rows) {
    const int in_row = Slice::lane_offset(pass.geometry.packs);
    const int capacity = team_lanes() * pass.geometry.packs * Slice::kPack;
    const auto held = static_cast<int>(
        max(min(width - slice.first + in_row, std::int64_t{capacity}), std::int64_t{0}));
    offset_ = computed_once(rows_before() * held + in_row);
    length_ = computed_once(held * staging_.stretch_rows);
  }

  __device__ __forceinline__ void fetch(const ConstRows& from, std::int64_t row,
                                        const plan::Buffer& buffer, char* stage) const {
    const int size = size_of(from.dtype);
    const char* start = address(from, row, slice_.first - offset_, size);
    // The bytes before the start share its aligned pack, so they belong to the same allocation.
    const int shift = misalignment(start);
    const int own = mover() * kPackBytes;
    const char* source = start + (own - shift);
    char* target = stretch(buffer, stage) + own;
    const bool reads_past = buffer.reads_past_rows && row + staging_.stretch_rows < rows_;
    if (reads_past && staging_.movers == kWarp) {
      for_each_pack_of_warp(length_ > 0 ? shift + length_ * size - own : 0,
                            [&](int at) { copy_async(target + at, source + at); });
      return;
    }
    const int elements = length(row);
    const int end = elements > 0 ? shift + elements * size - own : 0;
    int at = 0;
#pragma unroll 1
    for (; at < (reads_past ? end : end - (kPackBytes - 1)); at += staging_.movers * kPackBytes)
      copy_async(target + at, source + at);
    if (at < end) copy_start_of_pack(target + at, source + at, end - at);
  }

  // Where the thread's first element of an operand's row lies in shared memory.
  template <class AnyRows>
  __device__ __forceinline__ char* own_place(const AnyRows& rows, std::int64_t row, int size,
                                             const plan::Buffer& buffer, char* stage) const {
    return stretch(buffer, stage) + misalignment(address(rows, row, slice_.first - offset_, size)) +
           offset_ * size;
  }

  // Stores what the lanes have put at their own places in the output buffer.
  __device__ __forceinline__ void send(const Rows& to, std::int64_t row) const {
    const int size = size_of(to.dtype);
    char* start = address(to, row, slice_.first - offset_, size);
    const int shift = misalignment(start);
    const int end = shift + size * (row + staging_.stretch_rows <= rows_ ? length_ : length(row));
    const int body_begin = shift > 0 ? kPackBytes : 0;
    const int body_end = end & -kPackBytes;
    char* target = start - shift;
    const char* source = stretch(staging_.output, shared_memory());
    __syncwarp();

    const int own = body_begin + mover() * kPackBytes;
    const auto send_pack = [&, to_own = computed_once(target + own),
                            from_own = source + own](int at) {
      Pack<DType::float32>::load(from_own + at).store_global(to_own + at);
    };
    // The two partial packs go two bytes at a time.
    const auto send_edge = [&](int half) {
      const bool in_head = half < kPackBytes / 2;
      const int at = 2 * half + (in_head ? 0 : body_end - kPackBytes);
      if (at >= (in_head ? shift : body_begin) && at < (in_head ? min(body_begin, end) : end)) {
        *reinterpret_cast<std::uint16_t*>(target + at) =
            *reinterpret_cast<const std::uint16_t*>(source + at);
      }
    };
    if (staging_.movers == kWarp) {
      for_each_pack_of_warp(body_end - own, send_pack);
      send_edge(mover());
    } else {
#pragma unroll 1
      for (int at = 0; at < body_end - own; at += staging_.movers * kPackBytes) send_pack(at);
#pragma unroll 1
      for (int half = mover(); half < kPackBytes; half += staging_.movers) send_edge(half);
    }
    __syncwarp();
  }

 private:
  // Calls body(at) for 0, 512, 1024 and so on below `end`, with constant offsets.
  template <class Body>
  static __device__ __forceinline__ void for_each_pack_of_warp(int end, Body body) {
    constexpr int kStep = kWarp * kPackBytes;
    constexpr int kFor16Bits = ceil_div(Slice::kElements * 2 + 1, kPackBytes);
    constexpr int kFor32Bits = ceil_div(Slice::kElements * 4 + 1, kPackBytes);
    const auto visit = [&](int k) {
      if (k * kStep < end) body(k * kStep);
    };
    unrolled<kFor16Bits>(visit);
    if (kFor16Bits * kStep < end)
      unrolled<kFor32Bits - kFor16Bits>([&](int k) { visit(kFor16Bits + k); });
  }

  static __device__ __forceinline__ int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ int mover() const { return thread_ & (staging_.movers - 1); }
  __device__ __forceinline__ int rows_before() const {
    return threadIdx.y & (staging_.stretch_rows - 1);
  }

  __device__ __forceinline__ char* stretch(const plan::Buffer& buffer, char* stage) const {
    return stage + buffer.offset + (thread_ >> staging_.mover_bits) * buffer.pitch;
  }

  // The elements of a stretch that may reach past the last row.
  __device__ __forceinline__ int length(std::int64_t row) const {
    const std::int64_t rows_left =
        min(rows_ - row + rows_before(), std::int64_t{staging_.stretch_rows});
    return static_cast<int>(max(rows_left, std::int64_t{0})) *
           (length_ >> log2_of(staging_.stretch_rows));
  }

  const Slice& slice_;
  const plan::Staging& staging_;
  std::int64_t rows_;
  int thread_ = computed_once(thread());
  int offset_;  // elements of the stretch before this thread's
  int length_;
};

}  // namespace foldnorm::cuda
