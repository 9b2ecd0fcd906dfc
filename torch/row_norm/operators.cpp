// The row norms as users call them: checks, defaults, and the choice of kernel or composite form.
#include <torch/library.h>

#include "foldnorm/row_norm.h"
#include "row_norm/checks.h"
#include "row_norm/composite.h"
#include "row_norm/conditioned/operators.h"

namespace foldnorm::binding {
namespace {

void check_row_norm(const Tensor& input, const MaybeTensor& residual, c10::SymIntArrayRef shape,
                    const MaybeTensor& weight, const MaybeTensor& bias) {
  check_normalized_shape(input, shape);
  check_companion("residual", residual, input, "the input's shape", input.sym_sizes());
  check_companion("weight", weight, input, "normalized_shape", shape);
  check_companion("bias", bias, input, "normalized_shape", shape);
}

Epilogue checked_epilogue(MaybeName activation, std::optional<double> length,
                          std::optional<double> eps, bool centered) {
  if (!length) return {gate_named(activation)};
  TORCH_CHECK_VALUE(!centered && *length > 0 && std::isfinite(*length),
                    "foldnorm: length must be positive, and is not for a centered norm");
  TORCH_CHECK_VALUE(eps && !std::isnan(*eps), "foldnorm: the eps of normalize must be a number");
  return {gate_named(activation), *length, std::max(*eps, 0.0)};
}

Tensors normalize_rows(const Tensor& input, const MaybeTensor& residual, const MaybeTensor& weight,
                       const MaybeTensor& bias, RowNormSettings settings, std::optional<double> eps,
                       MaybeDType out_dtype) {
  // PyTorch's `normalize` divides by a length that autocast has widened.
  const bool has_length = settings.epilogue.length != 0;
  const at::ScalarType dtype = has_length ? checked_out_dtype(out_dtype, input, true)
                                          : row_norm_dtype(out_dtype, input, settings.centered);
  settings.eps = has_length ? 0 : eps_or_default(eps, present(residual) ? *residual : input);
  if (!has_kernels(dtype) || !kernels_serve(input, residual, weight, bias)) {
    return composite_row_norm(input, residual, weight, bias, settings, dtype);
  }
  static const auto forward = find_operator<RowNormForwardOp>("foldnorm::_row_norm_forward");
  return forward.call(input, residual, weight, bias, settings.dims, settings.centered, settings.eps,
                      settings.weight_offset, dtype, false, settings.of_channels,
                      settings.epilogue.as_list());
}

Tensors row_norm(const Tensor& input, const MaybeTensor& residual, c10::SymIntArrayRef shape,
                 const MaybeTensor& weight, const MaybeTensor& bias, std::optional<double> eps,
                 bool centered, double weight_offset, MaybeDType out_dtype, MaybeName activation,
                 std::optional<double> length, const MaybeTensor& scale, const MaybeTensor& shift,
                 const MaybeTensor& gate) {
  const auto has_leading = [&](const MaybeTensor& each) {
    return present(each) && each->dim() > std::ssize(shape);
  };
  if (present(scale) || present(shift) || present(gate) || has_leading(weight) ||
      has_leading(bias)) {
    check_row_norm(input, residual, shape, {}, {});
    TORCH_CHECK(!length, "foldnorm: a norm with a length takes no sides");
    TORCH_CHECK(present(residual) || !present(gate), "foldnorm: a gate needs a residual");
    return condition_rows({input, residual, weight, bias, scale, shift, gate}, shape,
                          {.centered = centered,
                           .activation = gate_named(activation),
                           .weight_offset = weight_offset},
                          eps, out_dtype);
  }
  check_row_norm(input, residual, shape, weight, bias);
  return normalize_rows(input, residual, weight, bias,
                        {.dims = std::ssize(shape),
                         .centered = centered,
                         .weight_offset = weight_offset,
                         .epilogue = checked_epilogue(activation, length, eps, centered)},
                        eps, out_dtype);
}

Tensors row_norm_of_stream(const Tensor& input, c10::SymIntArrayRef shape,
                           const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                           bool centered, double weight_offset, at::ScalarType out_dtype) {
  check_row_norm(input, std::nullopt, shape, weight, bias);
  const RowNormSettings settings = {.dims = std::ssize(shape),
                                    .centered = centered,
                                    .eps = eps,
                                    .weight_offset = weight_offset,
                                    .passes_input = true};
  if (records_gradients(input) && has_kernels(out_dtype) && kernels_serve(input, weight, bias))
    return recorded_row_norm(input, weight, bias, settings, out_dtype);
  return {normalize_rows(input, std::nullopt, weight, bias, settings, eps, out_dtype)[0], input};
}

Tensor channel_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                    std::optional<double> eps, bool centered, MaybeDType out_dtype,
                    MaybeName activation, std::optional<double> length) {
  check_norm_operand("input", input);
  check_has_channels(input);
  check_for_each_channel("weight", weight, input);
  check_for_each_channel("bias", bias, input);
  // PyTorch has a channels-last format only for two ranks. At the others, such input is rows.
  const bool has_format = input.dim() == 4 || input.dim() == 5;
  const bool is_rows =
      !has_format && is_surely(input.sym_stride(1), 1) && !is_surely(input.sym_stride(-1), 1);
  const RowNormSettings settings = {
      .dims = 1,
      .centered = centered,
      .of_channels = !is_rows,
      .epilogue = checked_epilogue(activation, length, eps, centered)};
  const Tensor output = normalize_rows(is_rows ? channels_to_end(input) : input, std::nullopt,
                                       weight, bias, settings, eps, out_dtype)[0];
  return is_rows ? channels_from_end(output) : output;
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  at::DimVector order = last_dimensions(tensor, tensor.dim());
  std::ranges::sort(order, {}, [&](std::int64_t dim) { return tensor.stride(dim); });
  std::int64_t span = 1;
  const bool is_nested = std::ranges::all_of(order, [&](std::int64_t dim) {
    const std::int64_t inside =
        std::exchange(span, span + (tensor.size(dim) - 1) * tensor.stride(dim));
    return tensor.size(dim) == 1 || tensor.stride(dim) >= inside;
  });
  if (is_nested) return false;
  if (elements_spanned(tensor) < tensor.numel()) return true;
  // Dimensions may interleave without meeting, which only a count can tell.
  const Tensor visited = at::zeros({elements_spanned(tensor)}, at::kBool);
  visited.as_strided(tensor.sizes(), tensor.strides()).fill_(true);
  return visited.count_nonzero().item<std::int64_t>() < tensor.numel();
}

void layer_norm_by_copy(Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                        const MaybeTensor& bias, double eps) {
  input.copy_(row_norm(input, std::nullopt, shape, weight, bias, eps, true, 0, input.scalar_type(),
                       {}, {}, {}, {}, {})[0]);
}

void layer_norm_in_place(Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                         const MaybeTensor& bias, double eps) {
  check_row_norm(input, std::nullopt, shape, weight, bias);
  if (input.is_meta()) return;
  TORCH_CHECK(
      !overlaps_itself(input),
      "foldnorm: layer_norm_ cannot write to input, whose elements share memory: more than "
      "one element of the written-to tensor refers to a single memory location. Use layer_norm");
  const std::int64_t dims = std::ssize(shape);
  const auto needs_copy = [&](const MaybeTensor& parameter) {
    return present(parameter) && (parameter->is_alias_of(input) || !is_aligned(*parameter));
  };
  const auto rows = kernels_serve(input, weight, bias) ? rows_in_place(input, dims) : std::nullopt;
  const Matrix matrix(input, dims);
  if (!rows || rows->group_rows != 0 || !is_aligned(input) || needs_copy(weight) ||
      needs_copy(bias))
    return layer_norm_by_copy(input, shape, weight, bias, eps);
  const InputRows scale(weight, dims);
  const InputRows shift(bias, dims);
  run_beside(input,
             RowNormForward{.rows = matrix.rows,
                            .width = matrix.width,
                            .input = *rows,
                            .weight = scale.vector(),
                            .bias = shift.vector(),
                            .eps = static_cast<float>(eps),
                            .output = {input.mutable_data_ptr(), rows->dtype, rows->stride}},
             Direction::forward);
}

void guard_layer_norm_in_place(Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                               const MaybeTensor& bias, double eps) {
  const auto has_tangent = [](const MaybeTensor& tensor) {
    return present(tensor) && tensor->_fw_grad(0).defined();
  };
  TORCH_CHECK(!records_gradients(input, weight, bias) && !has_tangent(input) &&
                  !has_tangent(weight) && !has_tangent(bias),
              "foldnorm: layer_norm_ is for inference and has no gradient, but input, weight or "
              "bias requires grad. "
              "Call it under torch.no_grad(), or use layer_norm");
  static const auto next = find_operator<LayerNormInPlaceOp>("foldnorm::layer_norm_");
  const at::AutoDispatchBelowAutograd below;
  next.call(input, shape, weight, bias, eps);
}

// Autograd must learn that a tensor it saved has changed.
void count_layer_norm_in_place(Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                               const MaybeTensor& bias, double eps) {
  static const auto next = find_operator<LayerNormInPlaceOp>("foldnorm::layer_norm_");
  const at::AutoDispatchBelowADInplaceOrView below;
  next.call(input, shape, weight, bias, eps);
  input.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "row_norm(Tensor input, Tensor? residual, SymInt[] normalized_shape, Tensor? weight, "
      "Tensor? bias, float? eps, bool centered, float weight_offset, ScalarType? out_dtype, "
      "str? activation=None, float? length=None, Tensor? scale=None, "
      "Tensor? shift=None, Tensor? gate=None) -> Tensor[]");
  define_operator(
      library,
      "row_norm_of_stream(Tensor(a -> *) input, SymInt[] normalized_shape, Tensor? weight, Tensor? "
      "bias, float eps, bool centered, float weight_offset, ScalarType out_dtype) -> Tensor(a)[]");
  define_operator(
      library,
      "layer_norm_(Tensor(a!) input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
      "float eps) -> ()");
  define_operator(
      library,
      "_row_norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int dims, "
      "bool centered, float eps, float weight_offset, ScalarType out_dtype, bool save, "
      "bool of_channels=False, float[]? epilogue=None) -> Tensor[]");
  define_operator(
      library,
      "_row_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, "
      "Tensor statistics, int dims, bool centered, float weight_offset, ScalarType? for_input, "
      "ScalarType? for_residual, ScalarType? for_weight, ScalarType? for_bias, "
      "bool of_channels=False, float[]? epilogue=None, Tensor? bias=None) -> Tensor[]");
  define_operator(
      library,
      "channel_norm(Tensor input, Tensor? weight, Tensor? bias, float? eps, bool centered, "
      "ScalarType? out_dtype=None, str? activation=None, float? length=None) -> Tensor");
  implement_composite(library, "row_norm", row_norm);
  implement_composite(library, "row_norm_of_stream", row_norm_of_stream);
  implement_composite(library, "channel_norm", channel_norm);
}
TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("layer_norm_", layer_norm_in_place);
}
// No transform of torch.func has a rule for an operator that writes.
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchDynamicLayerFrontMode, library) {
  library.impl("layer_norm_", layer_norm_by_copy);
}
TORCH_LIBRARY_IMPL(foldnorm, Tracer, library) { library.impl("layer_norm_", layer_norm_by_copy); }
TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("layer_norm_", guard_layer_norm_in_place);
}
TORCH_LIBRARY_IMPL(foldnorm, ADInplaceOrView, library) {
  library.impl("layer_norm_", count_layer_norm_in_place);
}

}  // namespace foldnorm::binding
