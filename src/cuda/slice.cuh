// The columns of a row that one thread holds, and the folds over them.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/team_fold.cuh"
#include "ops/row_norm.h"

namespace foldnorm::cuda {

// Hides how a value was made. Otherwise the compiler saves a register by working the whole index
// out again at every use, which doubles a kernel's instructions.
template <class T>
__device__ __forceinline__ T computed_once(T value) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
  return value;
}

// Up to K packs of N elements, a warp's worth of packs apart. With kWholePacks the row's width is a
// multiple of N. The elements inside the row are always the first `count`.
template <int N, int K, bool kWholePacks, class Column = std::int64_t>
struct Slice {
  static constexpr int kPack = N;
  static constexpr int kPacks = K;
  static constexpr int kElements = N * K;

  Column first;  // of element 0
  int step;      // columns from one pack to the next
  int count = 0;

  __device__ __forceinline__ Slice(Column width, int packs, unsigned piece) {
    const Column warp_first = static_cast<Column>(piece) * blockDim.x + threadIdx.x / kWarp * kWarp;
    first = computed_once<Column>((warp_first * packs + threadIdx.x % kWarp) * N);
    step = team_lanes() * N;
    const auto left = static_cast<int>(min(width - first, static_cast<Column>(packs * step)));
#pragma unroll
    for (int k = 0; k < K; ++k) count += max(0, min(left - k * step, N));
    count = computed_once(count);
  }

  __device__ __forceinline__ bool has_pack(int k) const { return k * N < count; }

  // Columns from the first pack to pack k, or 0 for an absent one, which may so be read in its
  // place.
  __device__ __forceinline__ int columns_to(int k) const { return has_pack(k) ? k * step : 0; }

  // Calls body(k) for each pack that starts inside the row.
  template <class Body>
  __device__ __forceinline__ void for_each_pack(Body body) const {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (has_pack(k)) body(k);
    }
  }

  template <class Body>
  static __device__ __forceinline__ void for_all_packs(Body body) {
#pragma unroll
    for (int k = 0; k < K; ++k) body(k);
  }

  // Calls body(i) for every element, inside the row or not: for arithmetic whose surplus is never
  // stored, which is quicker without branches.
  template <class Body>
  static __device__ __forceinline__ void for_all(Body body) {
#pragma unroll
    for (int i = 0; i < kElements; ++i) body(i);
  }

  // What add(sums, i) adds up over the elements inside the row. Each pack is a chain of its own.
  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    Sums<kSums> total = {};
#pragma unroll
    for (int k = 0; k < K; ++k) {
      Sums<kSums> part = {};
#pragma unroll
      for (int i = k * N; i < (k + 1) * N; ++i) {
        if (kWholePacks || i < count) add(part, i);
      }
      if (has_pack(k)) total = merge(total, part);
    }
    return total;
  }
};

template <class Math, class AnySlice>
__device__ __forceinline__ typename Math::Statistic fold_slice(const AnySlice& slice,
                                                               const float* x) {
  const auto squares_about = [&](float centre) {
    return slice.template sum<1>([&](Sums<1>& sums, int i) {
      sums.value[0] = multiply_add(x[i] - centre, x[i] - centre, sums.value[0]);
    });
  };
  if constexpr (Math::kCentered) {
    // Counting from the first element keeps a constant row exact. The second pass is about the
    // thread's own mean, so it does not matter if that element is an outlier.
    const auto count = static_cast<float>(slice.count);
    const float pivot = slice.count > 0 ? x[0] : 0.0F;
    const auto excess =
        slice.template sum<1>([&](Sums<1>& sums, int i) { sums.value[0] += x[i] - pivot; });
    const float mean = pivot + divide_by_count(excess.value[0], count);
    return {count, mean, squares_about(mean).value[0]};
  } else {
    return squares_about(0);
  }
}

template <class Math, class AnySlice>
__device__ __forceinline__ auto fold_gradient(const AnySlice& slice, const float* z,
                                              const float* g) {
  return slice.template sum<Math::kGradientSums>(
      [&](auto& sums, int i) { Math::add_gradient(sums, z[i], g[i]); });
}

}  // namespace foldnorm::cuda
