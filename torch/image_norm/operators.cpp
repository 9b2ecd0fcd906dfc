// GroupNorm and the EvoNorms as users call them: checks, and the choice of kernel or composite
// form.
#include <torch/library.h>

#include "common/norm_checks.h"
#include "image_norm/composite.h"

namespace foldnorm::binding {
namespace {

void check_parameters(const ImageOperands& operands) {
  check_for_each_channel("weight", operands.weight, operands.input);
  check_for_each_channel("bias", operands.bias, operands.input);
  check_for_each_channel("v", operands.v, operands.input);
}

bool image_kernels_serve(const ImageOperands& operands) {
  return kernels_serve(operands.input, operands.weight, operands.bias, operands.v) &&
         !is_surely(operands.input.sym_numel(), 0) &&
         operands.input.sym_size(1) <= std::numeric_limits<std::int32_t>::max();
}

Tensor run_image_kernels(const ImageOperands& operands, const MaybeTensor& running_var,
                         const ImageOptions& options, double eps, at::ScalarType dtype) {
  static const auto forward = find_operator<ImageForwardOp>("foldnorm::_image_norm_forward");
  return std::get<0>(forward.call(operands.input, operands.weight, operands.bias, operands.v,
                                  running_var, options.as_list(), eps, dtype));
}

Tensor group_norm(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, std::optional<std::string_view> activation,
                  MaybeDType out_dtype) {
  check_norm_operand("input", input);
  check_has_channels(input);
  check_groups(input, groups);
  const ImageOperands operands = {input, weight, bias};
  check_parameters(operands);
  const ImageOptions options = {
      .formula = ImageFormula::group_norm, .gate = gate_named(activation), .groups = groups};
  const at::ScalarType dtype = checked_out_dtype(out_dtype, input, autocast_widens("group_norm"));
  if (has_kernels(dtype) && image_kernels_serve(operands))
    return run_image_kernels(operands, std::nullopt, options, eps, dtype);
  return CompositeImageNorm(operands, options, eps).output(std::nullopt).to(dtype);
}

Tensor evo_norm_s(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                  const MaybeTensor& bias, const MaybeTensor& v, double eps,
                  std::optional<std::string_view> activation,
                  std::optional<std::string_view> spread, const MaybeTensor& gated) {
  check_batch_of_images(input);
  const ImageOperands operands = {input, weight, bias, v};
  check_parameters(operands);
  check_companion("the activation's result", gated, input, "the input's shape", input.sym_sizes());
  ImageOptions options = {ImageFormula::evo_norm_s, gate_named(activation), Spread::none};
  if (spread) {
    check_groups(input, groups);
    options.groups = groups;
    options.spread = choose<Spread>(
        "spread", *spread, {{"std", Spread::deviation}, {"rms", Spread::root_mean_square}});
  }
  if (!present(gated) && image_kernels_serve(operands))
    return run_image_kernels(operands, std::nullopt, options, eps, input.scalar_type());
  return CompositeImageNorm(operands, options, eps)
      .output(std::nullopt, gated)
      .to(input.scalar_type());
}

Tensor evo_norm_b(const Tensor& input, std::string_view variant, const MaybeTensor& weight,
                  const MaybeTensor& bias, const MaybeTensor& v, const Tensor& running_var,
                  bool training, double momentum, double eps) {
  check_batch_of_images(input);
  const ImageOperands operands = {input, weight, bias, v};
  check_parameters(operands);
  check_for_each_channel("running_var", running_var, input);
  const ImageOptions options = {
      .formula = choose<ImageFormula>("variant", variant,
                                      {{"B0", ImageFormula::evo_norm_b0},
                                       {"B1", ImageFormula::evo_norm_b1},
                                       {"B2", ImageFormula::evo_norm_b2}}),
      .training = training};
  TORCH_CHECK(!present(v) || options.formula == ImageFormula::evo_norm_b0, "foldnorm: EvoNorm ",
              variant, " has no v");
  if (image_kernels_serve(operands) && kernels_take(running_var) &&
      !records_gradients(running_var)) {
    if (!training)
      return run_image_kernels(operands, running_var, options, eps, input.scalar_type());
    static const auto update = find_operator<ImageUpdateOp>("foldnorm::_image_norm_update");
    return std::get<0>(
        update.call(input, weight, bias, v, running_var, options.as_list(), eps, momentum));
  }

  const CompositeImageNorm composite(operands, options, eps);
  const c10::SymInt count = input.sym_size(0) * input.sym_size(2) * input.sym_size(3);
  const bool measures = training && count > 0;
  const Tensor variance =
      measures ? composite.batch_variance().squeeze(1) : running_var.to(working_dtype(input));
  if (measures && count > 1) {
    const at::NoGradGuard only_values;
    const Tensor unbiased = variance.detach() * at::Scalar(count) / at::Scalar(count - 1);
    running_var.copy_(running_var.to(unbiased.scalar_type()) * (1 - momentum) +
                      unbiased * momentum);
  }
  return composite.output((variance + eps).sqrt()).to(input.scalar_type());
}

void implement_image_norms(torch::Library& library) {
  library.impl("group_norm", group_norm);
  library.impl("evo_norm_s", evo_norm_s);
  library.impl("evo_norm_b", evo_norm_b);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? "
      "activation, ScalarType? out_dtype) -> Tensor");
  define_operator(
      library,
      "evo_norm_s(Tensor input, int groups, Tensor? weight, Tensor? bias, Tensor? v, float eps, "
      "str? activation, str? spread, Tensor? gated) -> Tensor");
  define_operator(
      library,
      "evo_norm_b(Tensor input, str variant, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, bool training, float momentum, float eps) -> Tensor");
  define_operator(
      library,
      "_image_norm_forward(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor? "
      "running_var, int[] options, float eps, ScalarType out_dtype) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_update(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, int[] options, float eps, float momentum) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor? v, Tensor statistics, int[] options, bool[4] wanted) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(foldnorm, CompositeImplicitAutograd, library) { implement_image_norms(library); }
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchBatchedDecomposition, library) {
  implement_image_norms(library);
}
// It may write to running_var, so functionalize must meet the steps and not the whole.
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchDynamicLayerFrontMode, library) {
  library.impl("evo_norm_b", evo_norm_b);
}

}  // namespace foldnorm::binding
