// A thread's way through a tile: a batch of B runs at a time, each of R adjacent elements. Dtypes
// are run-time values, and a batch shares the cost of branching on them.
#pragma once

#include "common/cuda/run.cuh"
#include "common/cuda/tile.cuh"
#include "common/statistics.h"

namespace foldnorm::cuda {

template <int B, int R>
struct Batch {
  float value[B][R];

  // From shared memory, `step` bytes apart.
  __device__ __forceinline__ void load(unsigned address, int step, DType dtype) {
    with_dtype(dtype, [&](auto tag) {
      unrolled<B>([&](int k) {
        const auto run =
            Run<decltype(tag)::value, R>::load(from_shared_address(address + k * step));
        unrolled<R>([&](int j) { value[k][j] = run[j]; });
      });
    });
  }

  __device__ __forceinline__ void store(char* to, std::int64_t step, DType dtype) const {
    with_dtype(dtype, [&](auto tag) {
      unrolled<B>([&](int k) { Run<decltype(tag)::value, R>::store(to + k * step, value[k]); });
    });
  }

  // Calls body(run, element in it).
  template <class Body>
  static __device__ __forceinline__ void for_each(Body body) {
    unrolled<B * R>([&](int i) { body(i / R, i % R); });
  }
};

// Calls body(an unfilled batch, its first index) for indices from `first` by `step` below `end`.
template <int B, int R, class Body>
__device__ __forceinline__ void for_each_batch(int first, int step, int end, Body body) {
#pragma unroll 1
  for (; first + (B - 1) * step < end; first += B * step) body(Batch<B, R>{}, first);
#pragma unroll 1
  for (; first < end; first += step) body(Batch<1, R>{}, first);
}

// The moments of N sets, which are the elements of a run, or all one. A batch is summed as
// deviations from the mean so far, which can cancel by no more than the batch's size.
template <int N>
class RunningMoments {
 public:
  RunningMoments() = default;

  // From the sums of deviations from a pivot, and of their squares.
  __device__ __forceinline__ RunningMoments(float count, const float (&pivots)[N],
                                            const float (&sums)[N], const float (&squares)[N]) {
    unrolled<N>([&](int j) { mean_[j] = pivots[j]; });
    add(count, sums, squares);
  }

  template <int B, int R>
  __device__ __forceinline__ void add(const Batch<B, R>& batch) {
    constexpr int kChains = N == 1 && B > 1 ? 2 : N;
    if (count_ == 0) unrolled<N>([&](int j) { mean_[j] = batch.value[0][j]; });
    float sums[kChains] = {};
    float squares[kChains] = {};
    unrolled<B * R>([&](int i) {
      const float deviation = batch.value[i / R][i % R] - mean_[i % N];
      const int chain = i % kChains;
      sums[chain] = i < kChains ? deviation : sums[chain] + deviation;
      squares[chain] =
          i < kChains ? deviation * deviation : multiply_add(deviation, deviation, squares[chain]);
    });
    if constexpr (kChains > N) {
      sums[0] += sums[1];
      squares[0] += squares[1];
    }
    constexpr int kInSet = B * R / N;
    add(kInSet, sums, squares);
  }

  __device__ __forceinline__ Moments operator[](int j) const {
    return {count_, mean_[j], squared_deviations_[j]};
  }

  [[nodiscard]] __device__ __forceinline__ Moments merged() const {
    if constexpr (N == 1) {
      return (*this)[0];
    } else {
      static_assert(N == 4);
      return merge_halves(merge_halves((*this)[0], (*this)[1]),
                          merge_halves((*this)[2], (*this)[3]));
    }
  }

 private:
  __device__ __forceinline__ void add(float count, const float* sums, const float* squares) {
    count_ += count;
    const float share = divide_by_count(1, count_);
    unrolled<N>([&](int j) {
      const float move = sums[j] * share;
      mean_[j] += move;
      squared_deviations_[j] += multiply_add(-move, sums[j], squares[j]);
    });
  }

  float count_ = 0;
  float mean_[N] = {};
  float squared_deviations_[N] = {};
};

}  // namespace foldnorm::cuda
