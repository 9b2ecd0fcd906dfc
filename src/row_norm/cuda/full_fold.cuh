// TeamFold's result, bit for bit, for one fold of equally full threads. All that does not depend on
// the data happens in the constructor, while the row loads, and the rest runs nearly straight
// through. That saves 0.3 µs, a seventh of a small problem's time, and costs a few registers.
#pragma once

#include "row_norm/cuda/slice.cuh"
#include "row_norm/plan/plan.h"

namespace foldnorm::cuda {

template <plan::Team kTeam>
class FullFold {
 public:
  __device__ __forceinline__ FullFold(char* shared, int cluster) {
    if constexpr (kTeam == plan::Team::lanes) return;
    const unsigned warps = blockDim.x / kWarp;
    const unsigned lane = threadIdx.x % kWarp;
    senders_ = computed_once(static_cast<int>(kClustered ? warps * cluster : warps));
    slots_ = reinterpret_cast<float4*>(shared) + 1 + threadIdx.y * senders_;
    const float4* own = slots_ + (kClustered ? blockIdx.y * warps : 0) + threadIdx.x / kWarp;
    is_regular_ = senders_ <= kWarp && (senders_ & (senders_ - 1)) == 0;
    source_ = computed_once(shared_address(slots_ + (lane & (senders_ - 1))));
    sends_ = lane < (kClustered ? cluster : 1);
    if constexpr (kClustered) {
      auto* barrier = reinterpret_cast<std::uint64_t*>(shared);
      const bool is_first_thread = (threadIdx.x | threadIdx.y) == 0;
      open_mailboxes(barrier, is_first_thread);
      if (is_first_thread) expect_mail(barrier, blockDim.y * senders_ * sizeof(float4));
      barrier_ = computed_once(shared_address(barrier));
      target_ = computed_once(address_in(sends_ ? lane : 0, shared_address(own)));
      target_barrier_ = computed_once(address_in(sends_ ? lane : 0, barrier_));
      await_open_mailboxes();
    } else {
      target_ = computed_once(shared_address(own));
    }
  }

  template <class Statistic>
  __device__ __forceinline__ Statistic of_equals(Statistic own) const {
    if constexpr (kTeam == plan::Team::lanes) {
      return share(fold_lanes(own, static_cast<int>(blockDim.x), true), blockDim.x);
    }
    own = fold_lanes(own, kWarp, true);
    if constexpr (kClustered) {
      const float4 message = to_slot(share(own, kWarp));
      if (sends_) send_mail(target_, message, target_barrier_);
      await_mail(barrier_, 0);
    } else {
      if (sends_) *at(target_) = to_slot(own);
      __syncthreads();
    }
    if (!is_regular_) [[unlikely]]
      return fold_slots<Counts::equal, Statistic>(slots_, senders_);

    own = from_slot<Statistic>(*at(source_));
    if (senders_ > 4) {
      if (senders_ > 16) own = merge_equal_lane(own, 16);
      if (senders_ > 8) own = merge_equal_lane(own, 8);
      own = merge_equal_lane(own, 4);
    }
    if (senders_ > 2) own = merge_equal_lane(own, 2);
    return share(merge_equal_lane(own, 1), kWarp);
  }

 private:
  static constexpr bool kClustered = kTeam == plan::Team::cluster;

  static __device__ __forceinline__ float4* at(unsigned address) {
    return static_cast<float4*>(__cvta_shared_to_generic(address));
  }

  float4* slots_ = nullptr;
  int senders_ = 0;
  bool is_regular_ = false;  // a power of two of senders, one to a lane
  bool sends_ = false;
  // Addresses in shared memory.
  unsigned source_ = 0;
  unsigned target_ = 0;
  unsigned barrier_ = 0;
  unsigned target_barrier_ = 0;
};

}  // namespace foldnorm::cuda
