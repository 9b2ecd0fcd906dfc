// What lets one piece of maths compile for the GPU, for CPU scalars and for CPU vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "foldnorm/types.h"

// Always inlined: the CPU code is built once for each instruction set, and the linker must not
// lend one set's copy of a function to another.
#ifdef __CUDACC__
#define FOLDNORM_INLINE __host__ __device__ __forceinline__
#define FOLDNORM_LAMBDA
#else
#define FOLDNORM_INLINE inline __attribute__((always_inline))
#define FOLDNORM_LAMBDA __attribute__((always_inline))
#endif

namespace foldnorm {

// a * b + c. CUDA code is built without implicit contraction and fuses only here, so that all
// kernel variants round alike.
template <class V>
FOLDNORM_INLINE V multiply_add(const V& a, const V& b, const V& c) {
#ifdef __CUDA_ARCH__
  return __fmaf_rn(a, b, c);
#else
  return a * b + c;
#endif
}

// A sum that has overflowed would turn whatever it divides into a plausible 0.
template <class V>
FOLDNORM_INLINE V nan_if_infinite(const V& sum) {
  return multiply_add<V>(sum, 0.0F, sum);
}

FOLDNORM_INLINE float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0F / __builtin_sqrtf(x);
#endif
}

FOLDNORM_INLINE bool is_nan(float x) {
#ifdef __CUDA_ARCH__
  return isnan(x);
#else
  return __builtin_isnan(x) != 0;
#endif
}

FOLDNORM_INLINE float square_root(float x) {
#ifdef __CUDA_ARCH__
  float root;  // within a unit in the last place
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
#else
  return __builtin_sqrtf(x);
#endif
}

// a / count for a count of elements, where an error of two units in the last place is harmless.
// Gives 0 for 0 / 0.
FOLDNORM_INLINE float divide_by_count(float a, float count) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaxf(count, 1.0F)));
  return a * inverse;
#else
  return count > 0 ? a / count : 0.0F;
#endif
}

template <class T>
FOLDNORM_INLINE constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
FOLDNORM_INLINE constexpr T round_up(T a, std::type_identity_t<T> multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <DType D>
inline constexpr int kSizeOf = size_of(D);

template <DType D>
struct DTypeTag {
  static constexpr DType value = D;
};

// Calls body(tag), where decltype(tag)::value is `dtype` as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
FOLDNORM_INLINE void with_dtype(DType dtype, Body&& body) {
  if (dtype == DType::bfloat16) {
    body(DTypeTag<DType::bfloat16>{});
  } else if (dtype == DType::float32) {
    body(DTypeTag<DType::float32>{});
  } else {
    body(DTypeTag<DType::float16>{});
  }
}

// The address of an element. `size` is the element's size, for callers that know it as a constant.
FOLDNORM_INLINE const char* address(const ConstRows& rows, std::int64_t row, std::int64_t column,
                                    int size) {
  if (rows.group_rows != 0) [[unlikely]] {
    const std::uint32_t group = static_cast<std::uint32_t>(row) / rows.group_rows;
    column += group * rows.group_stride;
    row = static_cast<std::uint32_t>(row) - group * rows.group_rows;
  }
  return static_cast<const char*>(rows.data) + (row * rows.stride + column) * size;
}

FOLDNORM_INLINE char* address(const Rows& rows, std::int64_t row, std::int64_t column, int size) {
  return static_cast<char*>(rows.data) + (row * rows.stride + column) * size;
}

template <class AnyRows>
FOLDNORM_INLINE auto address(const AnyRows& rows, std::int64_t row, std::int64_t column) {
  return address(rows, row, column, size_of(rows.dtype));
}

FOLDNORM_INLINE ConstRows as_const(const Rows& rows) {
  return {rows.data, rows.dtype, rows.stride};
}
FOLDNORM_INLINE ConstVolume as_const(const Volume& volume) {
  return {volume.data, volume.dtype, volume.strides};
}
FOLDNORM_INLINE ConstRows as_row(const ConstVector& vector) {
  return {vector.data, vector.dtype, 0};
}
FOLDNORM_INLINE Rows as_row(const Vector& vector) { return {vector.data, vector.dtype, 0}; }

}  // namespace foldnorm
