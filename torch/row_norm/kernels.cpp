// Allocates the row norms' results and runs the core. On the meta device it only allocates, so
// tracing sees exactly the real shapes, strides and dtypes.
#include <torch/library.h>

#include "foldnorm/row_norm.h"
#include "row_norm/channel_kernels.h"
#include "row_norm/operators.h"

namespace foldnorm::binding {
namespace {

// Which of a tensor's dimensions make a row.
struct RowDimensions {
  std::int64_t dims;
  bool of_channels;

  // `is_plain`: without a residual or weight_offset, which the channel norms do not have.
  void check(const Tensor& input, bool is_plain) const {
    TORCH_CHECK(dims >= 1 && dims <= input.dim(), "foldnorm: dims is ", dims,
                ", but must be from 1 to the input's ", input.dim());
    TORCH_CHECK(!of_channels || (input.dim() >= 2 && dims == 1 && is_plain),
                "foldnorm: of_channels needs an input of (N, C, ...), dims of 1, and no "
                "residual or weight_offset");
  }

  [[nodiscard]] Tensor last_in(const Tensor& tensor) const {
    return of_channels ? tensor.movedim(1, -1) : tensor;
  }

  [[nodiscard]] c10::SymIntArrayRef shape(const Tensor& input) const {
    return input.sym_sizes().slice(of_channels ? 1 : input.dim() - dims, dims);
  }

  [[nodiscard]] Tensor result_for(const Tensor& input, at::ScalarType dtype) const {
    return of_channels ? image_like(input, dtype) : allocate(input.sym_sizes(), input, dtype);
  }

  // The result itself, or a tensor that has its rows adjacent and is then copied there.
  [[nodiscard]] Tensor written_for(const Tensor& result) const {
    if (!of_channels || !result.defined() || !is_planes(result)) return result;
    return allocate(last_in(result).sym_sizes(), result, result.scalar_type()).movedim(-1, 1);
  }

  // One float for each row: every rstd, and then every mean if rows are centered.
  [[nodiscard]] std::array<c10::SymInt, 2> statistics_shape(const Tensor& input,
                                                            bool centered) const {
    c10::SymInt rows = 1;
    for (std::int64_t dim = 0; dim < input.dim(); ++dim) {
      if (of_channels ? dim != 1 : dim < input.dim() - dims) rows *= input.sym_size(dim);
    }
    return {centered ? 2 : 1, rows};
  }
};

Tensors row_norm_forward(const Tensor& given_input, const MaybeTensor& given_residual,
                         const MaybeTensor& given_weight, const MaybeTensor& given_bias,
                         std::int64_t dims, bool centered, double eps, double weight_offset,
                         at::ScalarType out_dtype, bool save, bool of_channels,
                         EpilogueList epilogue) {
  const RowDimensions row = {dims, of_channels};
  const RowEpilogue options = Epilogue::from_list(epilogue).for_core();
  const KernelOperands checked("input", given_input);
  const Tensor input = checked.floating("input", given_input);
  const MaybeTensor residual = checked.floating("residual", given_residual, input.sym_sizes());
  row.check(input, !residual && weight_offset == 0);
  const MaybeTensor weight = checked.floating("weight", given_weight, row.shape(input));
  const MaybeTensor bias = checked.floating("bias", given_bias, row.shape(input));
  check_kernel_dtype("out_dtype", out_dtype);

  const Tensor output = row.result_for(input, out_dtype);
  const Tensor sum = present(residual) ? row.result_for(input, residual->scalar_type()) : Tensor();
  const Tensor statistics =
      save ? allocate(row.statistics_shape(input, centered), input, at::kFloat) : Tensor();
  Tensors results = defined_among({output, sum, statistics});
  if (input.is_meta()) return results;
  float* rstd = floats_of(statistics);
  if (of_channels && channel_kernels_serve(input, options, Direction::forward)) {
    ChannelProblem(input, weight, bias, centered, options).forward(eps, output, rstd);
    return results;
  }

  const Tensor written = row.written_for(output);
  Tensor rows = row.last_in(input);
  // Input that needs a copy is copied into the output and normalized there: no temporary.
  if (!rows.is_contiguous() && out_dtype == input.scalar_type() && !rows_in_place(rows, dims))
    rows = row.last_in(written.copy_(input));
  const Matrix matrix(rows, dims);
  const InputRows x(rows, dims);
  const InputRows added(residual, dims);
  const InputRows scale(weight, dims);
  const InputRows shift(bias, dims);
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
                            .output = output_rows(written, matrix.width),
                            .sum = output_rows(sum, matrix.width),
                            .mean = save && centered ? rstd + matrix.rows : nullptr,
                            .rstd = rstd,
                            .epilogue = options},
             Direction::forward);
  if (!written.is_same(output)) output.copy_(written);
  return results;
}

Tensors row_norm_backward(const Tensor& given_grad_output, const MaybeTensor& given_grad_sum,
                          const Tensor& given_input, const MaybeTensor& given_weight,
                          const Tensor& given_statistics, std::int64_t dims, bool centered,
                          double weight_offset, MaybeDType for_input, MaybeDType for_residual,
                          MaybeDType for_weight, MaybeDType for_bias, bool of_channels,
                          EpilogueList epilogue, const MaybeTensor& given_bias) {
  const RowDimensions row = {dims, of_channels};
  const RowEpilogue options = Epilogue::from_list(epilogue).for_core();
  const KernelOperands checked("input", given_input);
  const Tensor input = checked.floating("input", given_input);
  const Tensor grad_output = checked.floating("grad_output", given_grad_output, input.sym_sizes());
  const MaybeTensor grad_sum = checked.floating("grad_sum", given_grad_sum, input.sym_sizes());
  row.check(input, !grad_sum && !for_residual && weight_offset == 0);
  const MaybeTensor weight = checked.floating("weight", given_weight, row.shape(input));
  const MaybeTensor bias = checked.floating("bias", given_bias, row.shape(input));
  const Tensor statistics =
      checked.float32("statistics", given_statistics, row.statistics_shape(input, centered));
  for (const MaybeDType dtype : {for_input, for_residual, for_weight, for_bias})
    check_kernel_dtype("a gradient", dtype.value_or(at::kFloat));

  const Tensor grad_input = for_input ? row.result_for(input, *for_input) : Tensor();
  const Tensor grad_residual = for_residual ? row.result_for(input, *for_residual) : Tensor();
  const Tensor grad_weight = for_weight ? allocate(row.shape(input), input, *for_weight) : Tensor();
  const Tensor grad_bias = for_bias ? allocate(row.shape(input), input, *for_bias) : Tensor();
  Tensors results = defined_among({grad_input, grad_residual, grad_weight, grad_bias});
  if (input.is_meta()) return results;
  const Tensor saved = statistics.contiguous();
  const auto* rstd = saved.const_data_ptr<float>();
  if (of_channels && channel_kernels_serve(input, options, Direction::backward)) {
    ChannelProblem(input, weight, bias, centered, options)
        .backward(grad_output, rstd, grad_input, grad_weight, grad_bias);
    return results;
  }

  const Tensor written = row.written_for(grad_input);
  const Tensor rows = row.last_in(input);
  const Matrix matrix(rows, dims);
  const InputRows x(rows, dims);
  const InputRows of_output(row.last_in(grad_output), dims);
  const InputRows of_sum(grad_sum, dims);
  const InputRows scale(weight, dims);
  const InputRows shift(bias, dims);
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
                             .grad_input = output_rows(written, matrix.width),
                             .grad_residual = output_rows(grad_residual, matrix.width),
                             .grad_weight = output_vector(grad_weight),
                             .grad_bias = output_vector(grad_bias),
                             .epilogue = options,
                             .bias = shift.vector()},
             Direction::backward);
  if (!written.is_same(grad_input)) grad_input.copy_(written);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_row_norm_forward", row_norm_forward);
  library.impl("_row_norm_backward", row_norm_backward);
}

}  // namespace foldnorm::binding
