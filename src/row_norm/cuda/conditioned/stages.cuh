// Copies operands into shared memory ahead of their use. Backward, those are the next rows'.
// Forward, they are the sides, which would else each wait in L1's queue behind other warps' misses.
// A thread reads only what it has copied itself, so this needs no barrier.
#pragma once

#include "common/cuda/async_copy.cuh"
#include "row_norm/cuda/conditioned/row.cuh"

namespace foldnorm::cuda {

// A warp's stage has any saved statistics and then each operand, as [pack][access][lane].
template <class Steps, class Args, int N, int K>
class ConditionedStages {
 public:
  static constexpr bool kHasAny = N > 1;  // single elements are too short for such a copy
  static constexpr bool kIsBackward = std::is_same_v<Args, ConditionedNormBackward>;

  __device__ __forceinline__ ConditionedStages(const Args& args,
                                               const plan::ConditionedStaging& staging)
      : args_(args),
        staging_(staging),
        lane_((threadIdx.y * blockDim.x + threadIdx.x) % kWarp),
        first_(staging.start +
               (threadIdx.y * blockDim.x + threadIdx.x) / kWarp * staging.warp_bytes) {}

  // Into the stage that was read last.
  __device__ __forceinline__ void start_copying(const ScatteredSlice<N, K>& slice,
                                                const RowPlace& place) const {
    if constexpr (kIsBackward) copy_cached_async<8>(slot<8>(0), place.in(args_.statistics));
    if constexpr (kHasAny) {
      for_each_staged<Steps>(args_, [&](int index, const ConstVolume& operand) {
        if (!is_there(operand)) return;
        // Many rows share a table's, which may be shorter.
        const bool is_table = &operand == &args_.problem.cos || &operand == &args_.problem.sin;
        const auto copy = [&](auto tag) {
          constexpr DType D = decltype(tag)::value;
          char* row = place.in(operand);
          unrolled<K>([&](int k) {
            if (!slice.has_pack(k) || (is_table && slice.column[k] >= args_.problem.rotated))
              return;
            for_each_access<D>(index, k, [&](char* to, int bytes) {
              const char* from = at_column<D>(row, slice.column[k]) + bytes;
              if (!kIsBackward || is_table || kAccess<D> < kPackBytes)
                return copy_cached_async<kAccess<D>>(to, from);
              copy_async(to, from);
            });
          });
        };
        if (operand.dtype == DType::float32) return copy(DTypeTag<DType::float32>{});
        copy(DTypeTag<DType::float16>{});
      });
    }
  }

  // Moves on to the oldest stage, and waits until it is there.
  __device__ __forceinline__ void advance() {
    close_copy_group();
    stage_ = stage_ == staging_.last_stage ? 0 : stage_ + staging_.stage_bytes;
    await_copy_groups(staging_.count - 1);
  }

  __device__ __forceinline__ void finish() const {
    close_copy_group();
    await_copy_groups(0);
  }

  [[nodiscard]] __device__ __forceinline__ RowScale saved() const {
    const float2 pair = *reinterpret_cast<const float2*>(slot<8>(0));
    return {pair.x, pair.y};
  }

  // Calls body(i, element i) if the operand is staged. The compiler knows that by its address.
  template <class Body>
  __device__ __forceinline__ bool read(const ConstVolume& operand, Body body) const {
    int index = -1;
    for_each_staged<Steps>(args_, [&](int each, const ConstVolume& other) {
      if (&other == &operand) index = each;
    });
    if (index < 0) return false;
    if constexpr (!kIsBackward) finish();
    with_dtype(operand.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      unrolled<K>([&](int k) {
        for_each_access<D>(index, k, [&](const char* from, int bytes) {
          Pack<D, kAccess<D> / kSizeOf<D>>::load(from).for_each(k * N + bytes / kSizeOf<D>, body);
        });
      });
    });
    return true;
  }

 private:
  template <DType D>
  static constexpr int kAccess = std::min(N * kSizeOf<D>, kPackBytes);

  template <int kBytes>
  [[nodiscard]] __device__ __forceinline__ char* slot(int offset) const {
    return shared_memory() + (first_ + stage_ + lane_ * kBytes + offset);
  }

  // Calls body(its place in the stage, its bytes into the pack).
  template <DType D, class Body>
  __device__ __forceinline__ void for_each_access(int index, int k, Body body) const {
    constexpr int kInPack = N * kSizeOf<D> / kAccess<D>;
    char* first = slot<kAccess<D>>(staging_.operands[index]);
    unrolled<kInPack>(
        [&](int j) { body(first + (k * kInPack + j) * kWarp * kAccess<D>, j * kAccess<D>); });
  }

  const Args& args_;
  const plan::ConditionedStaging& staging_;
  unsigned lane_;
  unsigned first_;
  unsigned stage_ = 0;
};

}  // namespace foldnorm::cuda
