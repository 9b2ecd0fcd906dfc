// One element or adjacent ones as raw 32-bit words, and their way to and from memory and float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/plan/card.h"
#include "common/portable.h"

namespace foldnorm::cuda {

using plan::kPackBytes;
using plan::kWarp;

template <DType D>
inline constexpr int kPackElements = kPackBytes / kSizeOf<D>;

template <DType D>
__device__ __forceinline__ std::uint32_t load_bits(const void* from, int i) {
  return static_cast<const std::conditional_t<kSizeOf<D> == 4, std::uint32_t, std::uint16_t>*>(
      from)[i];
}

template <DType D, int N = kPackElements<D>>
struct Pack {
  static constexpr int kBytes = N * kSizeOf<D>;
  static constexpr int kWords = (kBytes + 3) / 4;
  std::uint32_t word[kWords];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (D == DType::float32) {
      return __uint_as_float(word[i]);
    } else if constexpr (D == DType::bfloat16) {
      return __uint_as_float(i % 2 == 0 ? word[i / 2] << 16 : word[i / 2] & 0xffff0000U);
    } else {
      const auto& pair = reinterpret_cast<const __half2&>(word[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

  // Calls take(first + i, element i).
  template <class Take>
  __device__ __forceinline__ void for_each(int first, Take take) const {
#pragma unroll
    for (int i = 0; i < N; ++i) take(first + i, (*this)[i]);
  }

  __device__ __forceinline__ void unpack(float* values) const {
    for_each(0, [&](int i, float value) { values[i] = value; });
  }

  static __device__ __forceinline__ Pack round(const float* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (D == DType::float32) {
        pack.word[i] = __float_as_uint(values[i]);
      } else if constexpr (D == DType::bfloat16) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[(2 * i + 1) % N]);
        pack.word[i] = reinterpret_cast<const std::uint32_t&>(pair);
      } else {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[(2 * i + 1) % N]);
        pack.word[i] = reinterpret_cast<const std::uint32_t&>(pair);
      }
    }
    return pack;
  }

  static __device__ __forceinline__ Pack filled(float value) {
    float values[N];
#pragma unroll
    for (float& each : values) each = value;
    return round(values);
  }

  // `from` is aligned to the pack's size, or to 16 bytes if that is less.
  static __device__ __forceinline__ Pack load(const void* from) {
    Pack pack;
    if constexpr (N == 1) {
      pack.word[0] = load_bits<D>(from, 0);
    } else if constexpr (kWords == 2) {
      const uint2 pair = *static_cast<const uint2*>(from);
      pack.word[0] = pair.x;
      pack.word[1] = pair.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 words = static_cast<const uint4*>(from)[i / 4];
        pack.word[i] = words.x;
        pack.word[i + 1] = words.y;
        pack.word[i + 2] = words.z;
        pack.word[i + 3] = words.w;
      }
    }
    return pack;
  }

  // For a pointer whose origin the compiler cannot see.
  static __device__ __forceinline__ Pack load_global(const void* from) {
    __builtin_assume(__isGlobal(from));
    return load(from);
  }

  // For global memory that is read once: it leaves L1 to the parameters.
  static __device__ __forceinline__ Pack stream(const void* from) {
    static_assert(kBytes == kPackBytes);
    Pack pack;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from)
                 : "memory");
    return pack;
  }

  // The same for a kernel that writes next to nothing. On an H100 it makes a read 2% quicker, and a
  // copy 1.5% slower.
  static __device__ __forceinline__ Pack scan(const void* from) {
    static_assert(kBytes == kPackBytes);
    Pack pack;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from)
                 : "memory");
    return pack;
  }

  __device__ __forceinline__ void store(void* to) const {
    if constexpr (N == 1) {
      store_element(to, 0);
    } else if constexpr (kWords == 2) {
      *static_cast<uint2*>(to) = {word[0], word[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        static_cast<uint4*>(to)[i / 4] = {word[i], word[i + 1], word[i + 2], word[i + 3]};
      }
    }
  }

  // For a pointer whose origin the compiler cannot see.
  __device__ __forceinline__ void store_global(void* to) const {
    __builtin_assume(__isGlobal(to));
    store(to);
  }

  // Element i alone, to its place in a pack at `to` of any alignment.
  __device__ __forceinline__ void store_element(void* to, int i) const {
    if constexpr (D == DType::float32) {
      static_cast<std::uint32_t*>(to)[i] = word[i];
    } else {
      static_cast<std::uint16_t*>(to)[i] = static_cast<std::uint16_t>(word[i / 2] >> 16 * (i % 2));
    }
  }
};

template <DType D>
__device__ __forceinline__ float load_element(const void* from, int i) {
  return Pack<D, 2>{{load_bits<D>(from, i)}}[0];
}

template <DType D>
__device__ __forceinline__ void store_element(void* to, std::int64_t i, float value) {
  const float pair[] = {value, value};
  Pack<D, 2>::round(pair).store_element(static_cast<char*>(to) + i * kSizeOf<D>, 0);
}

__device__ __forceinline__ int misalignment(const void* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kPackBytes);
}

// A pack at any element's address, as the two aligned ones around it. Both must be readable.
template <DType D>
struct StraddlingPack {
  Pack<DType::float32, 8> around;

  static __device__ __forceinline__ StraddlingPack load(const char* from) {
    return {decltype(around)::load(from - misalignment(from))};
  }

  // `shift` is that address's misalignment.
  [[nodiscard]] __device__ __forceinline__ Pack<D> shifted(int shift) const {
    std::uint32_t words[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? around.word[i + 2] : around.word[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
    Pack<D> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pack.word[i] =
          kSizeOf<D> == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * shift);
    return pack;
  }
};

// Stores four values from index i, or only the first `left` if that is fewer.
__device__ __forceinline__ void store_four(const Vector& to, std::int64_t i, const float* values,
                                           std::int64_t left) {
  with_dtype(to.dtype, [&](auto tag) {
    const auto pack = Pack<decltype(tag)::value, 4>::round(values);
    char* at = static_cast<char*>(to.data) + i * kSizeOf<decltype(tag)::value>;
    if (left >= 4 && misalignment(at) % decltype(pack)::kBytes == 0) return pack.store(at);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < left) pack.store_element(at, j);
    }
  });
}

}  // namespace foldnorm::cuda
