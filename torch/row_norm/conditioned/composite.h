// The row norms with sides in ordinary ATen operators.
#pragma once

#include "row_norm/composite.h"
#include "row_norm/conditioned/shapes.h"

namespace foldnorm::binding {

inline Tensor composite_rotation(const Tensor& values, const Tensor& cos, const Tensor& sin,
                                 bool interleaved) {
  const c10::SymInt rotated = cos.sym_size(-1);
  const Tensor first = values.slice_symint(-1, 0, rotated);
  const Tensor pairs = first.unflatten_symint(
      -1, interleaved ? c10::SymDimVector{rotated / 2, 2} : c10::SymDimVector{2, rotated / 2});
  const int dim = interleaved ? -1 : -2;
  const Tensor turned = at::stack({-pairs.select(dim, 1), pairs.select(dim, 0)}, dim).flatten(-2);
  return at::cat({first * cos + turned * sin, values.slice_symint(-1, rotated)}, -1);
}

// From what is normalized, which is the sum if there is a residual.
inline Tensor composite_conditioned(const Tensor& normalized, const ConditionedOperands& operands,
                                    const ConditionedOptions& options, double eps) {
  const at::ScalarType working = working_dtype(normalized);
  const auto opening = [&] {
    const Tensor gate = operands.gate.value().to(working);
    return options.opens_by_sigmoid ? gate.sigmoid() : composite_activation(Gate::silu, gate);
  };
  const Conditioning conditioning = options.conditioning;
  const Tensor x = conditioning == Conditioning::gate_before ? normalized * opening() : normalized;
  const Tensor z = composite_normalize(x, {.dims = 1, .centered = options.centered, .eps = eps}).z;
  Tensor result = composite_affine(z, operands.weight, operands.bias, options.weight_offset);
  if (conditioning == Conditioning::gate_after) return result * opening();
  if (conditioning == Conditioning::rotation)
    return composite_rotation(result, operands.cos.value(), operands.sin.value(),
                              options.interleaved);
  result = composite_affine(result, operands.scale, operands.shift, 1);
  return composite_activation(options.activation, result);
}

inline Tensors composite_conditioned_norm(const ConditionedOperands& operands,
                                          const ConditionedOptions& options, double eps,
                                          at::ScalarType out_dtype) {
  Tensor sum;
  Tensor normalized = operands.input;
  if (present(operands.residual)) {
    const Tensor branch = operands.input.to(working_dtype(operands.input));
    const Tensor total = composite_scale(branch, operands.gate, 0) + *operands.residual;
    sum = total.to(operands.residual->scalar_type()).contiguous();
    normalized = total + (sum - total).detach();  // so that its gradient is not rounded too
  }
  const Tensor output = composite_conditioned(normalized, operands, options, eps);
  at::DimVector order = result_order(operands, options);
  order.push_back(output.dim() - 1);
  at::DimVector places(order.size());
  std::iota(places.begin(), places.end(), 0);
  return defined_among(
      {output.to(out_dtype).permute(order).contiguous().movedim(places, order), sum});
}

}  // namespace foldnorm::binding
