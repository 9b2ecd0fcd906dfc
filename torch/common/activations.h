// The activations that the norms fuse: their names, and their composite forms.
#pragma once

#include "common/composite.h"

namespace foldnorm::binding {

using MaybeName = std::optional<std::string_view>;

inline Gate gate_named(MaybeName name) {
  if (!name) return Gate::none;
  return choose<Gate>("activation", *name,
                      {{"silu", Gate::silu}, {"relu", Gate::relu}, {"gelu", Gate::gelu}});
}

inline Gate gate_with_slope_named(MaybeName name) {
  return name == "leaky_relu" ? Gate::leaky_relu : gate_named(name);
}

inline Tensor composite_activation(Gate gate, const Tensor& x) {
  if (gate == Gate::silu) return x * x.sigmoid();
  if (gate == Gate::relu) return x.relu();
  return gate == Gate::gelu ? at::gelu(x) : x;
}

// It can be differentiated again, unlike ATen's silu_backward.
inline Tensor composite_activation_gradient(Gate gate, const Tensor& grad, const Tensor& x) {
  if (gate == Gate::silu) {
    const Tensor open = x.sigmoid();
    return grad * open * (1 + x * (1 - open));
  }
  if (gate == Gate::relu) return at::threshold_backward(grad, x, 0);
  return gate == Gate::gelu ? at::gelu_backward(grad, x) : grad;
}

}  // namespace foldnorm::binding
