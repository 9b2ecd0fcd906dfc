// The CPU's vectors as the Device of the families' formulas.
#pragma once

#include "common/cpu/simd.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

struct Cpu {
  static FOLDNORM_INLINE Floats select(const Floats::mask_type& holds, const Floats& chosen,
                                       const Floats& otherwise) {
    return choose(holds, chosen, otherwise);
  }

  static FOLDNORM_INLINE Floats magnitude(const Floats& x) { return stdx::abs(x); }

  template <class V>
  static FOLDNORM_INLINE V inverse(const V& x) {
    return 1 / x;
  }

  // e^x for x ≤ 0, within two units in the last place, and 0 below 1e-38. The library's own takes
  // one lane at a time.
  static FOLDNORM_INLINE Floats exp_of_negative(const Floats& x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves a whole number in the low bits
    const Floats shifted = x * 1.44269504F + kRounder;
    const Floats twos = shifted - kRounder;
    // ln 2 in two parts, of which the first has an exact product.
    const Floats rest = x - twos * 0x1.62ep-1F - twos * 3.19461849e-5F;
    Floats series = 1.0F / 5040;
    for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
      series = series * rest + term;
    using Bits = BitsOf<Floats>;
    const auto power = same_bits<Floats>(Bits((same_bits<Bits>(shifted) + 127U) << 23));
    return choose(x < -87.0F, Floats(0), Floats(series * power));
  }

  static FOLDNORM_INLINE Floats sigmoid(const Floats& x, const Floats& v = 1) {
    const Floats product = x * v;
    const Floats small = exp_of_negative(-stdx::abs(product));
    return choose(product < 0, small, Floats(1)) / (1 + small);
  }

  // For the elements after a row's last vector.
  static FOLDNORM_INLINE float select(bool holds, float chosen, float otherwise) {
    return holds ? chosen : otherwise;
  }
  static FOLDNORM_INLINE float magnitude(float x) { return __builtin_fabsf(x); }
  static FOLDNORM_INLINE float exp_of_negative(float x) { return exp_of_negative(Floats(x))[0]; }
  static FOLDNORM_INLINE float sigmoid(float x, float v) {
    return sigmoid(Floats(x), Floats(v))[0];
  }

  static FOLDNORM_INLINE float read(const ConstVector& vector, int i, float absent) {
    return vector.data != nullptr ? load<float>(vector.data, vector.dtype, i) : absent;
  }

  static FOLDNORM_INLINE void write(const Vector& vector, int i, float value) {
    if (vector.data != nullptr) store(vector.data, vector.dtype, i, value);
  }
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
