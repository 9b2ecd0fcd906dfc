// Vectors of floats, and their way to and from each dtype. FOLDNORM_ISA names the instruction set.
#pragma once

#include <bit>
#include <cstring>
#include <experimental/simd>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/portable.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

namespace stdx = std::experimental;

using Floats = stdx::native_simd<float>;
inline constexpr std::int64_t kLanes = Floats::size();

// V is float or Floats. The conversions below work on the bits of either.
template <class V>
using BitsOf =
    std::conditional_t<std::is_same_v<V, float>, std::uint32_t, stdx::native_simd<std::uint32_t>>;

template <class To, class From>
FOLDNORM_INLINE To same_bits(const From& from) {
  if constexpr (std::is_arithmetic_v<From>) {
    return std::bit_cast<To>(from);
  } else {
    typename From::value_type in[kLanes];
    typename To::value_type out[kLanes];
    from.copy_to(in, stdx::element_aligned);
    std::memcpy(out, in, sizeof(out));
    return To(out, stdx::element_aligned);
  }
}

template <class Mask, class Bits>
FOLDNORM_INLINE Bits choose(const Mask& mask, const Bits& chosen, Bits otherwise) {
  stdx::where(mask, otherwise) = chosen;
  return otherwise;
}

template <class V>
FOLDNORM_INLINE BitsOf<V> load_halves(const std::uint16_t* from) {
  if constexpr (std::is_same_v<V, float>) {
    return *from;
  } else {
    return BitsOf<V>(from, stdx::element_aligned);
  }
}

template <class Bits>
FOLDNORM_INLINE void store_halves(std::uint16_t* to, const Bits& bits) {
  if constexpr (std::is_arithmetic_v<Bits>) {
    *to = static_cast<std::uint16_t>(bits);
  } else {
    bits.copy_to(to, stdx::element_aligned);
  }
}

// With AVX2, byte shuffles take a third fewer instructions than widening and narrowing.
template <class V>
FOLDNORM_INLINE V load_bfloat16(const std::uint16_t* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (!std::is_same_v<V, float>) {
    const __m256i twice =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    const __m256i to_upper_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,
                                                      -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return V(_mm256_castsi256_ps(_mm256_shuffle_epi8(twice, to_upper_halves)));
  }
#endif
  return same_bits<V>(BitsOf<V>(load_halves<V>(from) << 16));
}

// A NaN needs its own test, since its payload could carry into the sign.
template <class V>
FOLDNORM_INLINE void store_bfloat16(std::uint16_t* to, const V& value) {
  using Bits = BitsOf<V>;
  const auto bits = same_bits<Bits>(value);
  const Bits rounded = bits + 0x7fffU + (bits >> 16 & 1U);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (!std::is_same_v<V, float>) {
    const auto floats = static_cast<__m256>(value);
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(floats, floats, _CMP_UNORD_Q));
    const __m256i upper_halves =
        _mm256_shuffle_epi8(_mm256_or_si256(static_cast<__m256i>(rounded), nan),
                            _mm256_set1_epi64x(0x0f0e0b0a07060302));
    const __m128i packed = _mm_blend_epi32(_mm256_castsi256_si128(upper_halves),
                                           _mm256_extracti128_si256(upper_halves, 1), 0b1100);
    return _mm_storeu_si128(reinterpret_cast<__m128i*>(to), packed);
  }
#endif
  store_halves(to, choose((bits & 0x7fffffffU) > 0x7f800000U, Bits(0x7fc0U), Bits(rounded >> 16)));
}

template <class V>
FOLDNORM_INLINE V load_float16(const std::uint16_t* from) {
#if defined(__AVX512F__)
  if constexpr (!std::is_same_v<V, float>) {
    return V(
        _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
  }
#elif defined(__AVX2__)
  if constexpr (!std::is_same_v<V, float>) {
    return V(_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
#endif
#ifdef __AVX2__
  return _cvtsh_ss(*from);
#else
  using Bits = BitsOf<V>;
  const Bits half = load_halves<V>(from);
  const Bits magnitude = (half & 0x7fffU) << 13;
  // A product corrects the exponent's bias, and normalizes a subnormal on the way.
  const auto finite = same_bits<Bits>(same_bits<V>(magnitude) * 0x1p112F);
  const Bits bits = choose(magnitude >= 0x0f800000U, Bits(magnitude | 0x7f800000U), finite);
  return same_bits<V>(Bits(bits | (half & 0x8000U) << 16));
#endif
}

template <class V>
FOLDNORM_INLINE void store_float16(std::uint16_t* to, const V& value) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, float>) {
    *to = static_cast<std::uint16_t>(
        _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT), 0));
  } else {
#ifdef __AVX512F__
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(to),
        _mm512_maskz_cvtps_ph(0xffff, static_cast<__m512>(value), _MM_FROUND_TO_NEAREST_INT));
#else
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(static_cast<__m256>(value), _MM_FROUND_TO_NEAREST_INT));
#endif
  }
#else
  using Bits = BitsOf<V>;
  const auto bits = same_bits<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffU;
  // Adding a half lets the adder round a subnormal result into the low bits.
  const Bits subnormal = same_bits<Bits>(same_bits<V>(magnitude) + 0.5F) - 0x3f000000U;
  Bits half = (magnitude - 0x38000000U + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  half = choose(magnitude < 0x38800000U, subnormal, half);
  half = choose(magnitude >= 0x47800000U, Bits(0x7c00U), half);
  half = choose(magnitude > 0x7f800000U, Bits(0x7e00U), half);
  store_halves(to, Bits(half | (bits >> 16 & 0x8000U)));
#endif
}

template <class V>
FOLDNORM_INLINE V load(const void* from, DType dtype, std::int64_t i) {
  const auto* halves = static_cast<const std::uint16_t*>(from) + i;
  if (dtype == DType::bfloat16) return load_bfloat16<V>(halves);
  if (dtype == DType::float16) return load_float16<V>(halves);
  if constexpr (std::is_same_v<V, float>) {
    return static_cast<const float*>(from)[i];
  } else {
    return V(static_cast<const float*>(from) + i, stdx::element_aligned);
  }
}

template <class V>
FOLDNORM_INLINE V floats_at(const float* from, std::int64_t i) {
  return load<V>(from, DType::float32, i);
}

// Rounds to the nearest, ties to even.
template <class V>
FOLDNORM_INLINE void store(void* to, DType dtype, std::int64_t i, const V& value) {
  auto* halves = static_cast<std::uint16_t*>(to) + i;
  if (dtype == DType::bfloat16) {
    store_bfloat16(halves, value);
  } else if (dtype == DType::float16) {
    store_float16(halves, value);
  } else if constexpr (std::is_same_v<V, float>) {
    static_cast<float*>(to)[i] = value;
  } else {
    value.copy_to(static_cast<float*>(to) + i, stdx::element_aligned);
  }
}

// An operand's dtype: a constant if all operands share one, else whatever the operand says.
template <DType D>
struct SameDType {
  static FOLDNORM_INLINE DType of(DType /*dtype*/) { return D; }
};

struct OwnDType {
  static FOLDNORM_INLINE DType of(DType dtype) { return dtype; }
};

// Calls body(SameDType or OwnDType), whichever fits the operands that are present.
template <class Body, class... Operands>
FOLDNORM_INLINE void with_dtypes(Body body, const ConstRows& first, const Operands&... others) {
  if (((others.data != nullptr && others.dtype != first.dtype) || ...)) return body(OwnDType{});
  with_dtype(first.dtype, [&](auto tag) { body(SameDType<decltype(tag)::value>{}); });
}

// One row of an operand.
template <class DTypes, class Byte>
struct Row {
  Byte* data;
  DType dtype;

  FOLDNORM_INLINE explicit operator bool() const { return data != nullptr; }

  template <class V>
  [[nodiscard]] FOLDNORM_INLINE V get(std::int64_t i) const {
    return load<V>(data, DTypes::of(dtype), i);
  }

  template <class V>
  FOLDNORM_INLINE void set(std::int64_t i, const V& value) const {
    store(data, DTypes::of(dtype), i, value);
  }
};

template <class DTypes, class AnyRows>
FOLDNORM_INLINE auto row_of(const AnyRows& rows, std::int64_t row) {
  auto* data =
      rows.data == nullptr ? nullptr : address(rows, row, 0, size_of(DTypes::of(rows.dtype)));
  return Row<DTypes, std::remove_pointer_t<decltype(data)>>{data, rows.dtype};
}

// Without the tests for an absent operand and for groups. Row 0 of an absent one is still absent.
template <class DTypes, class AnyRows>
FOLDNORM_INLINE auto known_row_of(const AnyRows& rows, std::int64_t row) {
  using Byte = std::conditional_t<std::is_same_v<AnyRows, Rows>, char, const char>;
  return Row<DTypes, Byte>{
      static_cast<Byte*>(rows.data) + row * rows.stride * size_of(DTypes::of(rows.dtype)),
      rows.dtype};
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
