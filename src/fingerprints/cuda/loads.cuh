// Reads fingerprints of any length and alignment, 16 bytes for each lane, with zeros past the end.
#pragma once

#include "common/cuda/unrolled.cuh"
#include "fingerprints/plan/plan.h"

namespace foldnorm::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;

struct AlignedLoad {
  static __device__ __forceinline__ uint4 at(const unsigned char* from, int left) {
    return left > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
  }
};

// Reads whole words, and so up to three bytes on either side of the row.
struct ShiftedLoad {
  static __device__ __forceinline__ uint4 at(const unsigned char* from, int left) {
    const int skipped = static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % 4);
    const auto* words = reinterpret_cast<const unsigned*>(from - skipped);
    unsigned raw[5];
    unrolled<5>([&](int i) { raw[i] = left > max(4 * i - skipped, 0) ? __ldg(words + i) : 0; });
    const auto word = [&](int i) {
      return __funnelshift_r(raw[i], raw[i + 1], 8 * skipped) &
             __funnelshift_lc(~0U, 0, 8 * max(left - 4 * i, 0));
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

struct BytewiseLoad {
  static __device__ __forceinline__ uint4 at(const unsigned char* from, int left) {
    uint4 words = {};
#pragma unroll 1
    for (int i = min(left, 16) - 1; i >= 0; --i) {
      words = {words.x << 8 | from[i], __funnelshift_l(words.x, words.y, 8),
               __funnelshift_l(words.y, words.z, 8), __funnelshift_l(words.z, words.w, 8)};
    }
    return words;
  }
};

// Calls body(load), where load(row, chunk) gives this lane's quarter of that chunk. The whole warp
// calls this, and `own_row` covers the rows that it will load.
template <class Body>
__device__ __forceinline__ void with_load(const Fingerprints& set, int bytes, int own_row,
                                          Body body) {
  // Or the compiler would keep every load's masks in registers, from one tile to the next.
  const int offset = computed_once(threadIdx.x % 4 * plan::kPackBytes);
  const auto by = [&]<class Load>(Load) {
    body([&](int row, int chunk) {
      const int skipped = chunk * plan::kChunkBytes;
      return Load::at(row_of(set, row) + offset + skipped, bytes - offset - skipped);
    });
  };
  if ((reinterpret_cast<std::uintptr_t>(set.data) | set.stride | bytes) % plan::kPackBytes == 0) {
    by(AlignedLoad{});
  } else if (__all_sync(kWholeWarp, own_row >= 3 && own_row < set.count - 3)) {
    by(ShiftedLoad{});
  } else {
    by(BytewiseLoad{});
  }
}

__device__ __forceinline__ int bits_in(uint4 words) {
  return __popc(words.x) + __popc(words.y) + __popc(words.z) + __popc(words.w);
}

// Over the four lanes that share a row.
__device__ __forceinline__ int sum_of_quarters(int count) {
  count += __shfl_xor_sync(kWholeWarp, count, 1);
  return count + __shfl_xor_sync(kWholeWarp, count, 2);
}

}  // namespace foldnorm::cuda
