// The image norms element by element, in four families.
//
// Backward, each channel of a sample folds into four sums, which stay linear when they are added up
// over a group or over the batch. add_gradient() also returns what comes through the element's
// own gate, and the statistics then pull on all elements alike.
#pragma once

#include "common/activations.h"
#include "common/statistics.h"
#include "foldnorm/image_norm.h"

namespace foldnorm {

// What a channel of one sample needs. A family uses only some.
template <class V>
struct ChannelTerms {
  V weight;
  V bias;
  V v;      // NormThenGate: leaky_relu's slope. Maximum: the factor of x on the right
  V mean;   // of the group, or 0 under a root mean square
  V scale;  // the inverse of the group's spread. Maximum: the instance's spread itself
  V gain;   // weight * scale. Maximum: the weight
  V floor;  // Maximum: the batch's deviation. Conditioned: the input's bias
  V slope;  // the statistics add slope * (x - mean) + shift to the input's gradient
  V shift;
};

template <class Family, class Device, Gate kGate, class V>
FOLDNORM_INLINE V through_gate(const ChannelTerms<V>& terms, const V& x, const V& grad) {
  Sums<4, V> unused = {};
  return Family::template add_gradient<Device, kGate>(unused, terms, x, grad);
}

template <class V>
FOLDNORM_INLINE V input_gradient(const ChannelTerms<V>& terms, const V& x, const V& gated) {
  return multiply_add(gated, terms.gain, multiply_add<V>(x - terms.mean, terms.slope, terms.shift));
}

// Its sums are the bias's gradient, the weight's, and both times the weight.
struct NormThenGate {
  static constexpr int kSums = 2;  // that add_gradient() adds to
  using Gates = GateList<Gate::silu, Gate::relu, Gate::gelu, Gate::leaky_relu>;

  template <class V>
  static FOLDNORM_INLINE V normalized(const ChannelTerms<V>& terms, const V& x) {
    return multiply_add<V>(x - terms.mean, terms.gain, terms.bias);
  }

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE Gated<V> gate_at(const ChannelTerms<V>& terms, const V& inner) {
    return gated<Device, kGate, V>(inner, kGate == Gate::leaky_relu ? terms.v : V(1));
  }

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE Gated<V> gate(const ChannelTerms<V>& terms, const V& x) {
    return gate_at<Device, kGate>(terms, normalized(terms, x));
  }

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V output(const ChannelTerms<V>& terms, const V& x) {
    return gate<Device, kGate>(terms, x).value;
  }

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V add_gradient(Sums<4, V>& sums, const ChannelTerms<V>& terms, const V& x,
                                        const V& grad) {
    const V inner = grad * gate<Device, kGate>(terms, x).by_x;
    sums.value[0] += inner;
    sums.value[1] = multiply_add<V>(inner, x - terms.mean, sums.value[1]);
    return inner;
  }

  static FOLDNORM_INLINE Sums<4> completed(const Sums<4>& sums, const ChannelTerms<float>& terms,
                                           ImageFormula /*formula*/) {
    const float by_weight = sums.value[1] * terms.scale;
    return {{sums.value[0], by_weight, sums.value[0] * terms.weight, by_weight * terms.weight}};
  }
};

// NormThenGate with sides, which its terms have taken in. Its sums are Σg, Σg · z and Σ(x − mean),
// where g came through the gate. They are weighted only when they are added up: sides.h.
struct Conditioned : NormThenGate {
  static constexpr int kSums = 3;

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V add_gradient(Sums<4, V>& sums, const ChannelTerms<V>& terms, const V& x,
                                        const V& grad) {
    sums.value[2] += x - terms.mean;
    return NormThenGate::add_gradient<Device, kGate>(sums, terms, x, grad);
  }

  static FOLDNORM_INLINE Sums<4> completed(const Sums<4>& sums, const ChannelTerms<float>& terms,
                                           ImageFormula /*formula*/) {
    return {{sums.value[0], sums.value[1] * terms.scale, sums.value[2]}};
  }

  // What its group needs of NormThenGate's sums.
  static FOLDNORM_INLINE Sums<4> for_group(const Sums<4>& completed, float weight) {
    return {{0, 0, completed.value[0] * weight, completed.value[1] * weight}};
  }
};

// A residual joins NormThenGate before its gate. Its gradient then goes on as that of a norm
// without a gate.
struct WithResidual {
  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V output(const ChannelTerms<V>& terms, const V& x, const V& residual) {
    return NormThenGate::gate_at<Device, kGate, V>(terms,
                                                   NormThenGate::normalized(terms, x) + residual)
        .value;
  }

  // `kept` is the output if `is_output`, and else the residual.
  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V gradient(const ChannelTerms<V>& terms, const V& x, const V& grad,
                                    const V& kept, bool is_output) {
    const bool tells = kGate == Gate::relu || (kGate == Gate::leaky_relu && is_output);
    const V inner = tells ? kept : V(NormThenGate::normalized(terms, x) + kept);
    return grad * NormThenGate::gate_at<Device, kGate>(terms, inner).by_x;
  }
};

// Its sums are the gradients of the bias, the weight and v, and the weight's times the weight.
struct GateThenScale {
  static constexpr int kSums = 3;
  using Gates = PlainGates;

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V output(const ChannelTerms<V>& terms, const V& x) {
    return multiply_add(gated<Device, kGate>(x, terms.v).value, terms.gain, terms.bias);
  }

  template <class Device, Gate kGate, class V>
  static FOLDNORM_INLINE V add_gradient(Sums<4, V>& sums, const ChannelTerms<V>& terms, const V& x,
                                        const V& grad) {
    const Gated<V> gate = gated<Device, kGate>(x, terms.v);
    sums.value[0] += grad;
    sums.value[1] = multiply_add(grad, gate.value, sums.value[1]);
    if constexpr (kGate == Gate::silu) sums.value[2] = multiply_add(grad, gate.by_v, sums.value[2]);
    return grad * gate.by_x;
  }

  static FOLDNORM_INLINE Sums<4> completed(const Sums<4>& sums, const ChannelTerms<float>& terms,
                                           ImageFormula /*formula*/) {
    return {{sums.value[0], sums.value[1] * terms.scale, sums.value[2] * terms.gain,
             sums.value[1] * terms.gain}};
  }
};

// x / max(floor, v * x + scale). With q = grad * x / max², its sums are the bias's gradient, Σq on
// the left, Σqx on the right, and Σq on the right times the scale. B1's v is the scale too, so its
// third sum goes into its fourth.
struct Maximum {
  static constexpr int kSums = 4;
  using Gates = GateList<>;

  template <class V>
  struct Divisor {
    decltype(V{} < V{}) is_left;
    V inverse;
  };

  template <class Device, class V>
  static FOLDNORM_INLINE Divisor<V> divisor(const ChannelTerms<V>& terms, const V& x) {
    const V right = multiply_add(x, terms.v, terms.scale);
    const auto is_left = right <= terms.floor;
    return {is_left, Device::inverse(Device::select(is_left, terms.floor, right))};
  }

  template <class Device, Gate, class V>
  static FOLDNORM_INLINE V output(const ChannelTerms<V>& terms, const V& x) {
    return multiply_add<V>(x * divisor<Device>(terms, x).inverse, terms.weight, terms.bias);
  }

  template <class Device, Gate, class V>
  static FOLDNORM_INLINE V add_gradient(Sums<4, V>& sums, const ChannelTerms<V>& terms, const V& x,
                                        const V& grad) {
    const Divisor<V> by = divisor<Device>(terms, x);
    const V q = grad * by.inverse * (x * by.inverse);
    const V on_right = Device::select(by.is_left, V(0), q);
    sums.value[0] += grad;
    sums.value[1] += q - on_right;
    sums.value[2] = multiply_add(on_right, x, sums.value[2]);
    sums.value[3] += on_right;
    return grad * by.inverse * Device::select(by.is_left, V(1), V(terms.scale * by.inverse));
  }

  static FOLDNORM_INLINE Sums<4> completed(Sums<4> sums, const ChannelTerms<float>& terms,
                                           ImageFormula formula) {
    if (formula == ImageFormula::evo_norm_b1) {
      sums.value[3] += sums.value[2];
      sums.value[2] = 0;
    }
    sums.value[3] *= terms.scale;
    return sums;
  }
};

FOLDNORM_INLINE bool has_sides(const ImageNorm& problem) {
  return problem.input_bias.data != nullptr || problem.scale.data != nullptr ||
         problem.shift.data != nullptr;
}

template <class Body>
void with_family(const ImageNorm& problem, Body&& body) {
  if (has_sides(problem)) {
    body(Conditioned{});
  } else if (is_norm_then_gate(problem.formula)) {
    body(NormThenGate{});
  } else if (problem.formula == ImageFormula::evo_norm_s) {
    body(GateThenScale{});
  } else {
    body(Maximum{});
  }
}

}  // namespace foldnorm
