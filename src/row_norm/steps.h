// What happens to an element before a row's statistics and after them, with the derivatives. Every
// kernel of both devices takes these as parameters: it decides when to load, and they say what to
// compute. V is a float or a CPU vector of floats.
#pragma once

#include "common/activations.h"
#include "foldnorm/row_norm.h"

namespace foldnorm {

// The prologue. A kernel skips it if there is no residual.
struct AddResidual {
  // The kernel rounds it to the sum's dtype, stores that, and normalizes that.
  template <class V>
  static FOLDNORM_INLINE V total(const V& input, const V& residual) {
    return input + residual;
  }

  // Which is also the input's gradient and the residual's.
  template <class V>
  static FOLDNORM_INLINE V total_gradient(const V& through_norm, const V& grad_sum) {
    return through_norm + grad_sum;
  }
};

// The epilogue that every kernel has. `z` is the normalized element, and `gain` the weight with its
// offset.
struct Affine {
  static constexpr bool kIsFused = false;

  // Calls body(what has output() and affine_gradient() for these options). A kernel asks once for
  // many elements.
  template <class Body>
  static FOLDNORM_INLINE void with_formula(const RowEpilogue& /*options*/, Body&& body) {
    body(Affine{});
  }

  // The factor that a row gets for its rstd.
  static FOLDNORM_INLINE float limited(const RowEpilogue& /*options*/, float rstd) { return rstd; }

  // Whether that factor does not depend on the row.
  static FOLDNORM_INLINE bool is_limited(const RowEpilogue& /*options*/, float /*rstd*/) {
    return false;
  }

  template <class V>
  static FOLDNORM_INLINE V output(const V& z, const V& gain, const V& bias) {
    return multiply_add(z, gain, bias);
  }

  // From the output's gradient to that of the affine step's result, which is also the bias's.
  template <class V>
  static FOLDNORM_INLINE V affine_gradient(const V& grad, const V& /*z*/, const V& /*gain*/,
                                           const V& /*bias*/) {
    return grad;
  }

  // These two go on from there, under any epilogue.
  template <class V>
  static FOLDNORM_INLINE V z_gradient(const V& grad, const V& gain) {
    return grad * gain;
  }

  template <class V>
  static FOLDNORM_INLINE V add_weight_gradient(const V& grad, const V& z, const V& sum) {
    return multiply_add(grad, z, sum);
  }
};

// The affine step and all that a RowEpilogue can ask for. Only a short list of variants has it.
template <class Device>
struct Fused {
  static constexpr bool kIsFused = true;

  static FOLDNORM_INLINE float limited(const RowEpilogue& options, float rstd) {
    return is_limited(options, rstd) ? options.most_rstd : rstd;
  }

  static FOLDNORM_INLINE bool is_limited(const RowEpilogue& options, float rstd) {
    return rstd >= options.most_rstd;
  }

  template <Gate kActivation>
  struct Formula {
    template <class V>
    static FOLDNORM_INLINE V output(const V& z, const V& gain, const V& bias) {
      return activated(z, gain, bias).value;
    }

    template <class V>
    static FOLDNORM_INLINE V affine_gradient(const V& grad, const V& z, const V& gain,
                                             const V& bias) {
      return grad * activated(z, gain, bias).by_x;
    }

    template <class V>
    static FOLDNORM_INLINE Gated<V> activated(const V& z, const V& gain, const V& bias) {
      return gated<Device, kActivation, V>(Affine::output(z, gain, bias), 1);
    }
  };

  template <class Body>
  static FOLDNORM_INLINE void with_formula(const RowEpilogue& options, Body&& body) {
    with_gate(PlainGates{}, options.activation,
              [&](auto gate) FOLDNORM_LAMBDA { body(Formula<decltype(gate)::value>{}); });
  }
};

}  // namespace foldnorm
