// One element, or a few adjacent ones in one access.
#pragma once

#include "common/cuda/pack.cuh"

namespace foldnorm::cuda {

// Only the first element is held if it repeats.
template <DType D, int N, bool kRepeats = false>
struct Run {
  static constexpr bool kSingle = N == 1 || kRepeats;
  Pack<D, kSingle ? 2 : N> pack;

  static __device__ __forceinline__ Run load(const char* from) {
    if constexpr (kSingle) {
      return {{{load_bits<D>(from, 0)}}};
    } else {
      return {Pack<D, N>::load(from)};
    }
  }

  static __device__ __forceinline__ void store(char* to, const float* values) {
    if constexpr (N == 1) {
      store_element<D>(to, 0, values[0]);
    } else {
      Pack<D, N>::round(values).store(to);
    }
  }

  __device__ __forceinline__ float operator[](int j) const { return pack[kSingle ? 0 : j]; }
};

}  // namespace foldnorm::cuda
