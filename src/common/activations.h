// The activations that the norms fuse, with their derivatives.
//
// V is a float or a CPU vector. For it a Device has select(), magnitude(), inverse(),
// exp_of_negative() and sigmoid(x, v), which is of their product.
#pragma once

#include "common/portable.h"

namespace foldnorm {

// What a caller does not use is never computed.
template <class V>
struct Gated {
  V value;
  V by_x;
  V by_v;
};

// `v` is the factor in silu's sigmoid, or leaky_relu's slope.
template <class Device, Gate kGate, class V>
FOLDNORM_INLINE Gated<V> gated(const V& x, const V& v) {
  if constexpr (kGate == Gate::none) {
    return {x, 1, 0};
  } else if constexpr (kGate == Gate::relu) {
    return {Device::select(x <= 0, V(0), x), Device::select(x <= 0, V(0), V(1)), 0};  // NaN passes
  } else if constexpr (kGate == Gate::leaky_relu) {
    const V slope = Device::select(x > 0, V(1), v);
    return {x * slope, slope, 0};
  } else if constexpr (kGate == Gate::silu) {
    const V open = Device::sigmoid(x, v);
    const V opening = x * multiply_add<V>(-open, open, open);
    return {x * open, multiply_add(opening, v, open), opening * x};
  } else {
    // The normal distribution's tail, within 1e-7: Abramowitz and Stegun, formula 7.1.26.
    const V t = Device::inverse(multiply_add<V>(Device::magnitude(x), 0.231641888F, 1));
    V series = multiply_add<V>(t, 0.530702715F, -0.726576014F);
    series = multiply_add<V>(series, t, 0.710706871F);
    series = multiply_add<V>(series, t, -0.142248368F);
    series = multiply_add<V>(series, t, 0.127414796F);
    const V bell = Device::exp_of_negative(x * x * -0.5F);
    const V tail = series * t * bell;
    const V open = Device::select(x > 0, V(1 - tail), tail);
    return {x * open, multiply_add<V>(x * bell, 0.398942280F, open), 0};
  }
}

template <Gate kGate>
struct GateTag {
  static constexpr Gate value = kGate;
};

// The activations that a kernel is compiled with, besides none.
template <Gate... kGates>
struct GateList {
  static constexpr bool has(Gate gate) { return ((gate == kGates) || ... || (gate == Gate::none)); }
};

using PlainGates = GateList<Gate::silu, Gate::relu, Gate::gelu>;  // they need no slope

// Calls body(tag), where decltype(tag)::value is `gate` as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
FOLDNORM_INLINE void with_gate(GateList<> /*compiled*/, Gate /*gate*/, Body&& body) {
  body(GateTag<Gate::none>{});
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <Gate kFirst, Gate... kOthers, class Body>
FOLDNORM_INLINE void with_gate(GateList<kFirst, kOthers...> /*compiled*/, Gate gate, Body&& body) {
  if (gate == kFirst) return body(GateTag<kFirst>{});
  with_gate(GateList<kOthers...>{}, gate, body);
}

}  // namespace foldnorm
