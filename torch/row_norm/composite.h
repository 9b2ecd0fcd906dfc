// The row norms in ordinary ATen operators: for float64, other devices, torch.func, and forward
// and higher derivatives.
#pragma once

#include "row_norm/operators.h"

namespace foldnorm::binding {

struct RowNormSettings {
  std::int64_t dims;
  bool centered;
  double eps;
  double weight_offset;
  bool of_channels;  // the rows run along the C of (N, C, ...), and `dims` is 1
  Epilogue epilogue;
  bool passes_input;  // as a second result, in the place of a sum

  [[nodiscard]] Tensor rows_of(const Tensor& tensor) const {
    return of_channels ? channels_to_end(tensor) : tensor;
  }
};

// On the kernels, with a node for autograd.
Tensors recorded_row_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                          const RowNormSettings& settings, at::ScalarType out_dtype);

struct Normalized {
  Tensor z;
  Tensor rstd;
  Tensor inverse_width;  // for each row, if it is scaled to a length: 0 if that was too short
};

inline Normalized composite_normalize(const Tensor& input, const RowNormSettings& settings) {
  const at::DimVector last = last_dimensions(input, settings.dims);
  Tensor x = input.to(working_dtype(input)).contiguous();
  if (settings.centered) x = deviations_over(x, last);
  if (const auto [_, length, least] = settings.epilogue; length != 0) {
    const Tensor squares = nan_if_overflowed((x * x).sum(last, true));
    const Tensor rstd = squares.clamp_min(least * least).rsqrt() * length;
    return {x * rstd, rstd, (squares >= least * least).to(x.scalar_type()) / (length * length)};
  }
  const Tensor rstd = nan_if_overflowed((x * x).mean(last, true) + settings.eps).rsqrt();
  return {x * rstd, rstd};
}

inline Tensor composite_scale(const Tensor& values, const MaybeTensor& weight, double offset) {
  return present(weight) ? values * (weight->to(values.scalar_type()) + offset) : values;
}

inline Tensor composite_affine(const Tensor& z, const MaybeTensor& weight, const MaybeTensor& bias,
                               double offset) {
  const Tensor scaled = composite_scale(z, weight, offset);
  return present(bias) ? scaled + *bias : scaled;
}

inline Tensors composite_row_norm(const Tensor& input, const MaybeTensor& residual,
                                  const MaybeTensor& weight, const MaybeTensor& bias,
                                  const RowNormSettings& settings, at::ScalarType out_dtype) {
  Tensor sum;
  if (present(residual)) sum = (input + *residual).to(residual->scalar_type()).contiguous();
  const Tensor z = composite_normalize(sum.defined() ? sum : settings.rows_of(input), settings).z;
  Tensor output = composite_epilogue(settings.epilogue,
                                     composite_affine(z, weight, bias, settings.weight_offset));
  if (settings.of_channels) output = laid_out_like(channels_from_end(output), input);
  return defined_among({output.to(out_dtype), sum});
}

struct RowNormGradients {
  Tensor input;
  Tensor residual;
  Tensor weight;
  Tensor bias;
};

// Autograd casts each gradient to its input's dtype, and drops those that nobody needs.
inline RowNormGradients composite_row_norm_backward(const Tensor& grad_output,
                                                    const Tensor& grad_sum, const Tensor& input,
                                                    const MaybeTensor& weight,
                                                    const MaybeTensor& bias,
                                                    const RowNormSettings& settings) {
  const at::DimVector last = last_dimensions(input, settings.dims);
  const auto [z, rstd, inverse_width] = composite_normalize(settings.rows_of(input), settings);
  Tensor grad = settings.rows_of(grad_output).to(z.scalar_type());
  if (settings.epilogue.activation != Gate::none) {
    grad = composite_affine_gradient(settings.epilogue, grad,
                                     composite_affine(z, weight, bias, settings.weight_offset));
  }
  const Tensor g = composite_scale(grad, weight, settings.weight_offset);
  Tensor grad_input = g - z * (inverse_width.defined() ? (g * z).sum(last, true) * inverse_width
                                                       : (g * z).mean(last, true));
  if (settings.centered) grad_input = grad_input - g.mean(last, true);
  grad_input = grad_input * rstd;
  if (grad_sum.defined()) grad_input = grad_input + grad_sum;
  if (settings.of_channels) grad_input = channels_from_end(grad_input);
  const auto shape = z.sym_sizes().slice(input.dim() - settings.dims);
  return {grad_input, grad_input, (grad * z).sum_to_size_symint(shape),
          grad.sum_to_size_symint(shape)};
}

}  // namespace foldnorm::binding
