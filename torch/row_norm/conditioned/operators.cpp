// The row norms with sides as users call them: checks, and the choice of kernel or composite form.
#include <torch/library.h>

#include "row_norm/checks.h"
#include "row_norm/conditioned/composite.h"
#include "row_norm/conditioned/shapes.h"

namespace foldnorm::binding {
namespace {

bool conditioned_kernels_serve(const ConditionedOperands& operands,
                               const ConditionedOptions& options) {
  const auto& [input, residual, weight, bias, scale, shift, gate, cos, sin] = operands;
  const std::int64_t most_width =
      options.conditioning == Conditioning::rotation ? kMostRotaryWidth : kMostConditionedWidth;
  const c10::SymInt rows = c10::multiply_integers(input.sym_sizes().slice(0, input.dim() - 1));
  return kernels_serve(input, residual, weight, bias, scale, shift, gate, cos, sin) &&
         !records_gradients(cos, sin) && input.dim() <= kMostConditionedRank &&
         input.sym_size(-1) <= most_width &&
         TORCH_GUARD_OR_TRUE(rows.sym_le(std::numeric_limits<std::int32_t>::max())) &&
         SetsOfRows(operands, options).has_one_index();
}

Tensors condition_last_dimension(const ConditionedOperands& operands,
                                 const ConditionedOptions& options, std::optional<double> given_eps,
                                 MaybeDType out_dtype) {
  const auto& [input, residual, weight, bias, scale, shift, gate, cos, sin] = operands;
  const at::ScalarType dtype = row_norm_dtype(out_dtype, input, options.centered);
  const double eps = eps_or_default(given_eps, present(residual) ? *residual : input);
  if (!has_kernels(dtype) || !conditioned_kernels_serve(operands, options))
    return composite_conditioned_norm(operands, options, eps, dtype);
  static const auto forward =
      find_operator<ConditionedForwardOp>("foldnorm::_conditioned_norm_forward");
  return forward.call(input, residual, weight, bias, scale, shift, gate, cos, sin,
                      options.as_list(), eps, options.weight_offset, dtype, false);
}

// It may have leading dimensions, which are then the input's.
void check_row_parameter(const char* name, const MaybeTensor& parameter, const Tensor& input,
                         c10::SymIntArrayRef shape) {
  const std::int64_t rank = present(parameter) ? parameter->dim() : 0;
  if (rank <= std::ssize(shape) || rank > input.dim())
    return check_companion(name, parameter, input, "normalized_shape", shape);
  check_companion(name, parameter, input, "normalized_shape, or the input's last sizes",
                  input.sym_sizes().slice(input.dim() - rank));
}

Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, c10::SymIntArrayRef shape,
                      const MaybeTensor& weight, std::optional<double> eps,
                      std::string_view activation, bool norm_before_gate, double weight_offset,
                      MaybeDType out_dtype) {
  check_normalized_shape(input, shape);
  TORCH_CHECK(gate.defined(), "foldnorm: gate must be a tensor, got None");
  check_companion("gate", gate, input, "the input's shape", input.sym_sizes());
  const ConditionedOptions options = {
      .conditioning = norm_before_gate ? Conditioning::gate_after : Conditioning::gate_before,
      .opens_by_sigmoid =
          choose<bool>("activation", activation, {{"silu", false}, {"sigmoid", true}}),
      .weight_offset = weight_offset};
  return condition_rows({.input = input, .weight = weight, .gate = gate}, shape, options, eps,
                        out_dtype)[0];
}

Tensor rotary_rms_norm(const Tensor& input, const MaybeTensor& weight, const Tensor& cos,
                       const Tensor& sin, std::optional<double> eps, bool interleaved,
                       double weight_offset, MaybeDType out_dtype) {
  check_norm_operand("input", input);
  TORCH_CHECK(input.dim() > 0, "foldnorm: input has no dimension to rotate");
  TORCH_CHECK(cos.defined() && sin.defined(), "foldnorm: cos and sin must be tensors, got None");
  check_row_parameter("weight", weight, input, input.sym_sizes().slice(input.dim() - 1));
  check_tables(cos, sin, input);
  const ConditionedOptions options = {.conditioning = Conditioning::rotation,
                                      .interleaved = interleaved,
                                      .weight_offset = weight_offset};
  return condition_last_dimension({.input = input, .weight = weight, .cos = cos, .sin = sin},
                                  options, eps, out_dtype)[0];
}

}  // namespace

Tensors condition_rows(const ConditionedOperands& operands, c10::SymIntArrayRef shape,
                       const ConditionedOptions& options, std::optional<double> eps,
                       MaybeDType out_dtype) {
  const auto& [input, residual, weight, bias, scale, shift, gate, cos, sin] = operands;
  check_row_parameter("weight", weight, input, shape);
  check_row_parameter("bias", bias, input, shape);
  check_broadcasts("scale", scale, input, shape);
  check_broadcasts("shift", shift, input, shape);
  check_broadcasts("gate", gate, input, shape);
  if (shape.size() == 1) return condition_last_dimension(operands, options, eps, out_dtype);
  const auto flat = [&](const MaybeTensor& each) {
    return present(each) ? MaybeTensor(each->flatten(-std::ssize(shape))) : std::nullopt;
  };
  Tensors results = condition_last_dimension({flat(input).value(), flat(residual), flat(weight),
                                              flat(bias), flat(scale), flat(shift), flat(gate)},
                                             options, eps, out_dtype);
  for (Tensor& each : results) each = each.unflatten_symint(-1, shape);
  return results;
}

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(library,
                  "gated_rms_norm(Tensor input, Tensor gate, SymInt[] normalized_shape, Tensor? "
                  "weight, float? eps, str activation, bool norm_before_gate, float weight_offset, "
                  "ScalarType? out_dtype) -> Tensor");
  define_operator(
      library,
      "rotary_rms_norm(Tensor input, Tensor? weight, Tensor cos, Tensor sin, float? eps, "
      "bool interleaved, float weight_offset, ScalarType? out_dtype) -> Tensor");
  define_operator(
      library,
      "_conditioned_norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? "
      "bias, Tensor? scale, Tensor? shift, Tensor? gate, Tensor? cos, Tensor? sin, int[] "
      "options, float eps, float weight_offset, ScalarType out_dtype, bool save) -> "
      "Tensor[]");
  define_operator(
      library,
      "_conditioned_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor "
      "normalized, Tensor? branch, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? "
      "shift, Tensor? gate, Tensor? cos, Tensor? sin, Tensor statistics, int[] options, "
      "float weight_offset, ScalarType? for_input, ScalarType? for_residual, int wanted) "
      "-> Tensor[]");
  implement_composite(library, "gated_rms_norm", gated_rms_norm);
  implement_composite(library, "rotary_rms_norm", rotary_rms_norm);
}

}  // namespace foldnorm::binding
