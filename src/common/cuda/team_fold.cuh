// Folds one statistic from each thread of a team, in a fixed order, whether the team is part of a
// warp, several warps or a cluster. threadIdx.x counts within the team, and threadIdx.y the teams.
#pragma once

#include <cstring>

#include "common/cuda/cluster.cuh"
#include "common/plan/geometry.h"
#include "common/statistics.h"

namespace foldnorm::cuda {

using plan::Geometry;
using plan::kWarp;

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int log2_of(int power_of_two) { return 31 - __clz(power_of_two); }

// The lanes of one warp that belong to a team.
__device__ __forceinline__ int team_lanes() { return min(static_cast<int>(blockDim.x), kWarp); }

template <class Statistic>
__device__ __forceinline__ float4 to_slot(const Statistic& statistic) {
  static_assert(sizeof(Statistic) <= sizeof(float4) && sizeof(float4) == plan::kStatisticBytes);
  float4 slot = {};
  std::memcpy(&slot, &statistic, sizeof(statistic));
  return slot;
}

template <class Statistic>
__device__ __forceinline__ Statistic from_slot(float4 slot) {
  Statistic statistic;
  std::memcpy(&statistic, &slot, sizeof(statistic));
  return statistic;
}

template <class Step>
__device__ __forceinline__ void for_each_distance(int lanes, Step step) {
  if (lanes == kWarp) [[likely]] {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) step(distance);
  } else {
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) step(distance);
  }
}

// Whether all threads of a team hold equally many elements.
enum class Counts : std::uint8_t { any, equal };

// Merges with the lane `distance` away, which holds as many elements.
template <int N>
__device__ __forceinline__ Sums<N> merge_equal_lane(Sums<N> sums, int distance) {
#pragma unroll
  for (float& value : sums.value) value += __shfl_xor_sync(kAllLanes, value, distance);
  return sums;
}

__device__ __forceinline__ Moments merge_equal_lane(Moments own, int distance) {
  return merge_halves(own, {own.count, __shfl_xor_sync(kAllLanes, own.mean, distance),
                            __shfl_xor_sync(kAllLanes, own.squared_deviations, distance)});
}

// Folds each group of `lanes` lanes, a power of two. At least its first lane gets the result.
template <int N>
__device__ __forceinline__ Sums<N> fold_lanes(Sums<N> sums, int lanes,
                                              bool /*equal_counts*/ = false) {
  for_each_distance(lanes, [&](int distance) { sums = merge_equal_lane(sums, distance); });
  return sums;
}

// Lanes that hold nothing come last in their group.
__device__ __forceinline__ Moments fold_lanes(Moments own, int lanes, bool equal_counts) {
  if (equal_counts) {
    for_each_distance(lanes, [&](int distance) { own = merge_equal_lane(own, distance); });
  } else {
    for_each_distance(lanes, [&](int distance) {
      own = merge(own, {__shfl_xor_sync(kAllLanes, own.count, distance),
                        __shfl_xor_sync(kAllLanes, own.mean, distance),
                        __shfl_xor_sync(kAllLanes, own.squared_deviations, distance)});
    });
  }
  return own;
}

__device__ __forceinline__ Moments fold_lanes(Moments own, int lanes) {
  int equal_counts;
  __match_all_sync(kAllLanes, __float_as_uint(own.count), &equal_counts);
  return fold_lanes(own, lanes, equal_counts != 0);
}

// Gives the result of fold_lanes to the whole group. Sums are symmetric, so it has them already.
template <int N>
__device__ __forceinline__ Sums<N> share(Sums<N> sums, int /*lanes*/) {
  return sums;
}

__device__ __forceinline__ Moments share(Moments first, int lanes) {
  return {first.count, __shfl_sync(kAllLanes, first.mean, 0, lanes),
          __shfl_sync(kAllLanes, first.squared_deviations, 0, lanes)};
}

// Merges merge_run(begin, end) over runs of the `count` entries that `threads` share. Thousands of
// like terms in one float32 sum round the same way each time, and cost it two digits.
template <class MergeRun>
__device__ __forceinline__ auto merge_in_runs(unsigned count, unsigned threads,
                                              MergeRun merge_run) {
  constexpr unsigned kRunLength = 256;  // for each thread, which adds them four at a time
  const unsigned length = kRunLength * threads;
  auto total = merge_run(0U, min(length, count));
#pragma unroll 1
  for (unsigned begin = length; begin < count; begin += length) [[unlikely]]
    total = merge(total, merge_run(begin, min(begin + length, count)));
  return total;
}

// Adds up four floats from each of `layers` places, `pitch` floats apart, in order.
__device__ __forceinline__ Sums<4> sum_layers(const float* first, int layers, int pitch) {
  Sums<4> total = {};
#pragma unroll 4
  for (int layer = 0; layer < layers; ++layer) {
    total =
        merge(total, from_slot<Sums<4>>(*reinterpret_cast<const float4*>(first + layer * pitch)));
  }
  return total;
}

// Each warp folds the statistics of all its team's warps, and every lane gets the result.
template <Counts kCounts, class Statistic>
__device__ __forceinline__ Statistic fold_slots(const float4* slots, int senders) {
  const int lanes = min(1 << (32 - __clz(senders - 1)), kWarp);
  int slot = static_cast<int>(threadIdx.x) & (lanes - 1);
  Statistic own = slot < senders ? from_slot<Statistic>(slots[slot]) : Statistic{};
#pragma unroll 1
  for (slot += kWarp; slot < senders; slot += kWarp)
    own = merge(own, from_slot<Statistic>(slots[slot]));
  own = kCounts == Counts::equal ? fold_lanes(own, lanes, (senders & (lanes - 1)) == 0)
                                 : fold_lanes(own, lanes);
  return share(own, lanes);
}

// For a kernel that folds once, within a block, and needs the result in the team's first thread
// alone. The other warps are done sooner than with TeamFold. `shared` has Geometry::fold_bytes().
template <class Statistic>
__device__ __forceinline__ Statistic fold_to_first_thread(Statistic own, char* shared) {
  own = fold_lanes(own, team_lanes());
  if (blockDim.x <= kWarp) return own;
  const unsigned warps = blockDim.x / kWarp;
  float4* slots = reinterpret_cast<float4*>(shared) + threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = to_slot(own);
  __syncthreads();
  if (threadIdx.x >= kWarp) return own;
  return fold_lanes(threadIdx.x < warps ? from_slot<Statistic>(slots[threadIdx.x]) : Statistic{},
                    kWarp);
}

class TeamFold {
 public:
  // Every thread of the cluster constructs it, and then folds equally often, at least once.
  // `shared` has Geometry::fold_bytes().
  __device__ __forceinline__ TeamFold(char* shared, int cluster)
      : shared_(shared), cluster_(cluster) {
    if (cluster_ > 1) open_mailboxes(barriers(), is_first_thread());
  }

  template <Counts kCounts = Counts::any, class Statistic>
  __device__ __forceinline__ Statistic operator()(Statistic own) {
    const int lanes = team_lanes();
    own = kCounts == Counts::equal ? fold_lanes(own, lanes, true) : fold_lanes(own, lanes);
    if (blockDim.x <= kWarp && cluster_ == 1) return share(own, lanes);
    const int senders = static_cast<int>(blockDim.x) / kWarp * cluster_;
    return fold_slots<kCounts, Statistic>(exchange(own, senders), senders);
  }

  // If all threads hold equally many elements.
  template <class Statistic>
  __device__ __forceinline__ Statistic of_equals(Statistic own) {
    return operator()<Counts::equal>(own);
  }

 private:
  static __device__ __forceinline__ bool is_first_thread() {
    return (threadIdx.x | threadIdx.y) == 0;
  }

  __device__ __forceinline__ std::uint64_t* barriers() const {
    return reinterpret_cast<std::uint64_t*>(shared_);
  }

  // Returns the statistics of all the team's warps. Rounds alternate between two sets of slots, so
  // one wait a round is enough: no warp can get two rounds ahead of another.
  template <class Statistic>
  __device__ __forceinline__ const float4* exchange(const Statistic& own, int senders) {
    const unsigned set = round_ % 2;
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned warp = threadIdx.x / kWarp;
    float4* slots =
        reinterpret_cast<float4*>(shared_) + 1 + (set * blockDim.y + threadIdx.y) * senders;
    if (cluster_ == 1) {
      if (lane == 0) slots[warp] = to_slot(own);
      __syncthreads();
    } else {
      const float4 message = to_slot(share(own, kWarp));
      std::uint64_t* barrier = barriers() + set;
      if (round_ == 0) await_open_mailboxes();
      if (is_first_thread()) expect_mail(barrier, blockDim.y * senders * sizeof(float4));
      if (lane < cluster_) {
        const float4* slot = slots + cluster_rank() * (blockDim.x / kWarp) + warp;
        send_mail(address_in(lane, shared_address(slot)), message,
                  address_in(lane, shared_address(barrier)));
      }
      await_mail(shared_address(barrier), round_ / 2 % 2);
    }
    ++round_;
    return slots;
  }

  char* shared_;
  int cluster_;
  unsigned round_ = 0;
};

}  // namespace foldnorm::cuda
