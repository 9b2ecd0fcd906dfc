// Allocates the row norms' results and runs the core. On the meta device it only allocates, so
// tracing sees exactly the real shapes, strides and dtypes.
#include <torch/library.h>

#include "channel_norm_kernels.h"
#include "foldnorm/row_norm.h"
#include "operators.h"

namespace foldnorm::binding {
namespace {

// Statistics are one float for each row: every rstd, and then every mean if rows are centered.
Tensor allocate_statistics(const Tensor& input, std::int64_t dims, bool centered) {
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : input.sym_sizes().slice(0, input.dim() - dims)) rows *= size;
  return allocate({centered ? 2 : 1, rows}, input, at::kFloat);
}

Tensors row_norm_forward(const Tensor& input, const MaybeTensor& residual,
                         const MaybeTensor& weight, const MaybeTensor& bias, std::int64_t dims,
                         bool centered, double eps, double weight_offset, at::ScalarType out_dtype,
                         bool save, bool planar) {
  if (planar) {
    const Tensor output = allocate_planes(input, out_dtype);
    if (!input.is_meta() && !channel_kernels_serve(input)) {
      Tensors results = row_norm_forward(input, residual, weight, bias, dims, centered, eps,
                                         weight_offset, out_dtype, save, false);
      results[0] = output.copy_(results[0]);
      return results;
    }
    const Tensor statistics = save ? allocate_statistics(input, dims, centered) : Tensor();
    if (!input.is_meta())
      ChannelProblem(input, weight, centered).forward(bias, eps, output, floats_of(statistics));
    return defined_among({output, statistics});
  }
  const Tensor output = allocate(input.sym_sizes(), input, out_dtype);
  const Tensor sum =
      present(residual) ? allocate(input.sym_sizes(), input, residual->scalar_type()) : Tensor();
  const Tensor statistics = save ? allocate_statistics(input, dims, centered) : Tensor();
  if (!input.is_meta()) {
    const Matrix matrix(input, dims);
    // Input that needs a copy is copied into the output and normalized there: no temporary.
    const bool through_output =
        !input.is_contiguous() && out_dtype == input.scalar_type() && !rows_in_place(input, dims);
    const InputRows x(through_output ? output.copy_(input) : input, dims);
    const InputRows added(residual, dims);
    const InputRows scale(weight, dims);
    const InputRows shift(bias, dims);
    float* rstd = save ? statistics.mutable_data_ptr<float>() : nullptr;
    run_beside(input,
               RowNormForward{.norm = centered ? Norm::layer : Norm::rms,
                              .rows = matrix.rows,
                              .width = matrix.width,
                              .input = x.rows(),
                              .residual = added.rows(),
                              .weight = scale.vector(),
                              .bias = shift.vector(),
                              .eps = static_cast<float>(eps),
                              .weight_offset = static_cast<float>(weight_offset),
                              .output = output_rows(output, matrix.width),
                              .sum = output_rows(sum, matrix.width),
                              .mean = save && centered ? rstd + matrix.rows : nullptr,
                              .rstd = rstd},
               Direction::forward);
  }
  return defined_among({output, sum, statistics});
}

Tensors row_norm_backward(const Tensor& grad_output, const MaybeTensor& grad_sum,
                          const Tensor& input, const MaybeTensor& weight, const Tensor& statistics,
                          std::int64_t dims, bool centered, double weight_offset,
                          MaybeDType for_input, MaybeDType for_residual, MaybeDType for_weight,
                          MaybeDType for_bias, bool planar) {
  const auto gradient = [&](c10::SymIntArrayRef sizes, MaybeDType dtype) {
    return dtype ? allocate(sizes, input, *dtype) : Tensor();
  };
  const auto shape = input.sym_sizes().slice(input.dim() - dims);
  if (planar && !input.is_meta() && !channel_kernels_serve(input)) {
    Tensors results =
        row_norm_backward(grad_output, grad_sum, input, weight, statistics, dims, centered,
                          weight_offset, for_input, for_residual, for_weight, for_bias, false);
    if (for_input) results[0] = allocate_planes(input, *for_input).copy_(results[0]);
    return results;
  }
  const Tensor grad_input = planar && for_input ? allocate_planes(input, *for_input)
                                                : gradient(input.sym_sizes(), for_input);
  const Tensor grad_residual = gradient(input.sym_sizes(), for_residual);
  const Tensor grad_weight = gradient(shape, for_weight);
  const Tensor grad_bias = gradient(shape, for_bias);
  if (planar && !input.is_meta()) {
    const Tensor saved = statistics.contiguous();
    ChannelProblem(input, weight, centered)
        .backward(grad_output, saved.const_data_ptr<float>(), grad_input, grad_weight, grad_bias);
  } else if (!input.is_meta()) {
    const Matrix matrix(input, dims);
    const InputRows x(input, dims);
    const InputRows of_output(grad_output, dims);
    const InputRows of_sum(grad_sum, dims);
    const InputRows scale(weight, dims);
    const InputRows saved(statistics, 2);
    const auto* rstd = static_cast<const float*>(saved.rows().data);
    run_beside(input,
               RowNormBackward{.norm = centered ? Norm::layer : Norm::rms,
                               .rows = matrix.rows,
                               .width = matrix.width,
                               .input = x.rows(),
                               .grad_output = of_output.rows(),
                               .grad_sum = of_sum.rows(),
                               .weight = scale.vector(),
                               .weight_offset = static_cast<float>(weight_offset),
                               .mean = centered ? rstd + matrix.rows : nullptr,
                               .rstd = rstd,
                               .grad_input = output_rows(grad_input, matrix.width),
                               .grad_residual = output_rows(grad_residual, matrix.width),
                               .grad_weight = output_vector(grad_weight),
                               .grad_bias = output_vector(grad_bias)},
               Direction::backward);
  }
  return defined_among({grad_input, grad_residual, grad_weight, grad_bias});
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_row_norm_forward", row_norm_forward);
  library.impl("_row_norm_backward", row_norm_backward);
}

}  // namespace foldnorm::binding
