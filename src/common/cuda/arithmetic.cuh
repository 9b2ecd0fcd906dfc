// The GPU as the Device of the families' formulas.
#pragma once

#include "common/cuda/pack.cuh"

namespace foldnorm::cuda {

// The functions are within two units in the last place. A result below 1e-38 becomes 0.
struct Gpu {
  static __device__ __forceinline__ float select(bool holds, float chosen, float otherwise) {
    return holds ? chosen : otherwise;
  }

  static __device__ __forceinline__ float magnitude(float x) { return fabsf(x); }

  static __device__ __forceinline__ float inverse(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  static __device__ __forceinline__ float exp_of_negative(float x) {
    return power_of_two(x * kLog2OfE);
  }

  static __device__ __forceinline__ float sigmoid(float x, float v = 1) {
    return inverse(1 + power_of_two(x * (v * -kLog2OfE)));
  }

  // Without a branch, so that several are on their way at once. The clobber keeps the load behind
  // a barrier, or a wait for the kernel that writes the vector.
  static __device__ __forceinline__ float read(const ConstVector& vector, int i, float absent) {
    const int size = vector.data != nullptr ? size_of(vector.dtype) : 0;
    unsigned short half = 0;
    asm volatile(
        "{ .reg .pred wide, narrow;"
        "  setp.eq.s32 wide, %2, 4; setp.eq.s32 narrow, %2, 2;"
        "  @wide ld.global.f32 %0, [%3]; @narrow ld.global.u16 %1, [%3]; }"
        : "+f"(absent), "+h"(half)
        : "r"(size), "l"(address_of(vector, i, size))
        : "memory");
    const float widened = vector.dtype == DType::float16 ? Pack<DType::float16, 2>{{half}}[0]
                                                         : Pack<DType::bfloat16, 2>{{half}}[0];
    return size == 2 ? widened : absent;
  }

  // The same for an aligned run of four, in one access.
  static __device__ __forceinline__ float4 read_four(const ConstVector& vector, int first,
                                                     float absent) {
    const int size = vector.data != nullptr ? size_of(vector.dtype) : 0;
    float wide[] = {absent, absent, absent, absent};
    std::uint32_t low = 0;
    std::uint32_t high = 0;
    asm volatile(
        "{ .reg .pred wide, narrow;"
        "  setp.eq.s32 wide, %6, 4; setp.eq.s32 narrow, %6, 2;"
        "  @wide ld.global.v4.f32 {%0, %1, %2, %3}, [%7]; @narrow ld.global.v2.u32 {%4, %5}, [%7]; "
        "}"
        : "+f"(wide[0]), "+f"(wide[1]), "+f"(wide[2]), "+f"(wide[3]), "+r"(low), "+r"(high)
        : "r"(size), "l"(address_of(vector, first, size))
        : "memory");
    const auto element = [&](int j) {
      const float widened = vector.dtype == DType::float16
                                ? Pack<DType::float16, 4>{{low, high}}[j]
                                : Pack<DType::bfloat16, 4>{{low, high}}[j];
      return size == 2 ? widened : wide[j];
    };
    return {element(0), element(1), element(2), element(3)};
  }

  static __device__ __forceinline__ void write(const Vector& vector, int i, float value) {
    if (vector.data == nullptr) return;
    with_dtype(vector.dtype,
               [&](auto tag) { store_element<decltype(tag)::value>(vector.data, i, value); });
  }

 private:
  static constexpr float kLog2OfE = 1.44269504F;

  static __device__ __forceinline__ const char* address_of(const ConstVector& vector, unsigned i,
                                                           unsigned size) {
    return static_cast<const char*>(vector.data) + std::uint64_t{i} * size;
  }

  static __device__ __forceinline__ float power_of_two(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
};

}  // namespace foldnorm::cuda
