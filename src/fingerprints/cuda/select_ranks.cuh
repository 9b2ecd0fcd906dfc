// A block finds and sorts the highest of a list of distinct ranks.
//
// `Owner` gives each kernel shared variables of its own, whose addresses are then constants.
#pragma once

#include "fingerprints/cuda/loads.cuh"

namespace foldnorm::cuda {

// A rank that at least k and at most `room` of the list reach. It is built a byte at a time.
template <class Owner>
__device__ inline Rank rank_near_kth(const Rank* ranks, unsigned count, unsigned k, unsigned room) {
  constexpr int kDigits = 256;
  constexpr int kInLane = kDigits / plan::kWarp;
  __shared__ unsigned histogram[kDigits];  // from the highest digit down
  __shared__ unsigned found[3];            // the digit, the ranks above it, and those that have it
  Rank prefix = 0;
  unsigned above = 0;
  for (int shift = 56; shift >= 0; shift -= 8) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
      const Rank digit = (ranks[i] ^ prefix) >> shift;
      if (digit < kDigits) atomicAdd(&histogram[kDigits - 1 - digit], 1);
    }
    __syncthreads();
    if (threadIdx.x < plan::kWarp) {
      const unsigned* own = histogram + threadIdx.x * kInLane;
      unsigned in_lane = 0;
      unrolled<kInLane>([&](int i) { in_lane += own[i]; });
      unsigned through = in_lane;
      unrolled<5>([&](int step) {
        const unsigned before = __shfl_up_sync(kWholeWarp, through, 1 << step);
        if (threadIdx.x >= 1 << step) through += before;
      });
      unsigned higher = above + through - in_lane;
      unrolled<kInLane>([&](int i) {
        if (higher < k && higher + own[i] >= k) {
          found[0] = kDigits - 1 - (threadIdx.x * kInLane + i);
          found[1] = higher;
          found[2] = own[i];
        }
        higher += own[i];
      });
    }
    __syncthreads();
    prefix |= Rank{found[0]} << shift;
    above = found[1];
    if (above + found[2] <= room) break;
  }
  return prefix;
}

// Batcher's bitonic network, for a power of two.
__device__ inline void sort_falling(Rank* ranks, unsigned count) {
  for (std::uint64_t run = 2; run <= count; run *= 2) {
    for (unsigned gap = run / 2; gap > 0; gap /= 2) {
      for (unsigned i = threadIdx.x; i < count / 2; i += blockDim.x) {
        const unsigned low = 2 * i - (i & (gap - 1));
        const Rank a = ranks[low];
        const Rank b = ranks[low + gap];
        if ((a < b) == ((low & run) == 0)) {
          ranks[low] = b;
          ranks[low + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

// Leaves the k highest at the start of `best`, with zeros if there are fewer. `room` is the size of
// `best`: a power of two, k or more.
template <class Owner>
__device__ inline void select_ranks(const Rank* ranks, unsigned count, unsigned k, Rank* best,
                                    unsigned room) {
  __shared__ unsigned taken;
  const Rank least = count > room ? rank_near_kth<Owner>(ranks, count, k, room) : 0;
  if (threadIdx.x == 0) taken = 0;
  __syncthreads();
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    const Rank rank = ranks[i];
    if (rank >= least) best[atomicAdd(&taken, 1)] = rank;
  }
  __syncthreads();
  const unsigned sorted = 1U << (32 - __clz(max(taken, k) - 1));
  for (unsigned i = taken + threadIdx.x; i < sorted; i += blockDim.x) best[i] = 0;
  __syncthreads();
  sort_falling(best, sorted);
}

}  // namespace foldnorm::cuda
