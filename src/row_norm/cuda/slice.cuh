// The columns of a row that one thread holds, and the folds over them. In both kinds of slice the
// elements inside the row are the first `count`, and threads that hold any come first in the team.
#pragma once

#include "common/cuda/arithmetic.cuh"
#include "common/cuda/pack.cuh"
#include "common/cuda/team_fold.cuh"
#include "common/cuda/unrolled.cuh"
#include "row_norm/formulas.h"

namespace foldnorm::cuda {

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Each pack is a chain of additions of its own.
template <int N, int K, int kSums, class Add, class HasPack>
__device__ __forceinline__ Sums<kSums> sum_packs(Add add, HasPack has_pack) {
  Sums<kSums> total = {};
  unrolled<K>([&](int k) {
    if constexpr (N == 1) {
      if (has_pack(k)) add(total, k);
    } else {
      Sums<kSums> part = {};
      unrolled<N>([&](int j) { add(part, k * N + j); });
      if (has_pack(k)) total = merge(total, part);
    }
  });
  return total;
}

// For a width of whole packs: up to K packs of N elements, a warp's worth of packs apart.
template <int N, int K, class Column = std::int64_t>
struct PackSlice {
  static constexpr int kPack = N;
  static constexpr int kPacks = K;
  static constexpr int kElements = N * K;

  Column first;  // of element 0
  int step;      // columns from one pack to the next
  int count = 0;

  __device__ __forceinline__ PackSlice(Column width, int packs, unsigned piece,
                                       int lanes = team_lanes()) {
    const Column warp_first = static_cast<Column>(piece) * blockDim.x + threadIdx.x / kWarp * kWarp;
    first = computed_once<Column>((warp_first * packs + threadIdx.x % kWarp) * N);
    step = lanes * N;
    const auto left = static_cast<int>(min(width - first, static_cast<Column>(packs * step)));
    count = computed_once(max(left + step - 1, 0) >> log2_of(lanes) & -N);
  }

  // Columns from the first element of the thread's lane 0 to its own.
  static __device__ __forceinline__ int lane_offset(int /*packs*/) {
    return threadIdx.x % kWarp * N;
  }

  __device__ __forceinline__ bool has_pack(int k) const { return k * N < count; }

  // Columns from the first pack to pack k, or 0 for an absent one, which may so be read in its
  // place.
  __device__ __forceinline__ int columns_to(int k) const { return has_pack(k) ? k * step : 0; }

  template <class Body>
  __device__ __forceinline__ void for_each_pack(Body body) const {
    unrolled<K>([&](int k) {
      if (has_pack(k)) body(k);
    });
  }

  // Calls body(i, its columns from the first) for each element inside the row.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    for_each_pack([&](int k) { unrolled<N>([&](int j) { body(k * N + j, k * step + j); }); });
  }

  // What add(sums, i) adds up over the elements inside the row.
  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    return sum_packs<N, K, kSums>(add, [&](int k) { return has_pack(k); });
  }
};

// For any width: a run of up to E adjacent elements.
template <int E>
struct RunSlice {
  static constexpr int kPack = 1;
  static constexpr int kElements = E;

  std::int64_t first;
  int count;
  bool warp_is_full;  // then no element needs a test

  __device__ __forceinline__ RunSlice(std::int64_t width, int run, unsigned piece) {
    first = computed_once((std::int64_t{piece} * blockDim.x + threadIdx.x) * run);
    count = static_cast<int>(max(min(width - first, std::int64_t{run}), std::int64_t{0}));
    count = computed_once(count);
    warp_is_full = __all_sync(kAllLanes, count == E);
  }

  static __device__ __forceinline__ int lane_offset(int run) { return threadIdx.x % kWarp * run; }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    if (warp_is_full) return unrolled<E>([&](int i) { body(i, i); });
    const int inside = computed_once(count);  // or every predicate would be kept in a register
    unrolled<E>([&](int i) {
      if (i < inside) body(i, i);
    });
  }

  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    Sums<kSums> chains[2] = {};
    for_each([&](int i, int /*columns*/) { add(chains[i % 2], i); });
    return merge(chains[0], chains[1]);
  }
};

// Calls body(the epilogue's formula, i) for i below kCount, unrolled.
template <class Math, int kCount, class Body>
__device__ __forceinline__ void through_epilogue(const RowEpilogue& options, Body body) {
  Math::Epilogue::with_formula(
      options, [&](auto epilogue) { unrolled<kCount>([&](int i) { body(epilogue, i); }); });
}

struct Nothing {
  __device__ void operator()() const {}
};

template <class Math, class AnySlice, class Between = Nothing>
__device__ __forceinline__ typename Math::Statistic fold_slice(const AnySlice& slice,
                                                               const float* x,
                                                               Between between_passes = {}) {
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
    between_passes();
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
