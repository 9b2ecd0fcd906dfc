// GroupNorm, InstanceNorm and the EvoNorms as users call them: checks, and the choice of kernel or
// composite form.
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

OutputAndStatistics run_image_kernels(const ImageOperands& operands, const MaybeTensor& running_var,
                                      const ImageOptions& options, double eps,
                                      at::ScalarType dtype) {
  static const auto forward = find_operator<ImageForwardOp>("foldnorm::_image_norm_forward");
  return forward.call(operands.input, operands.weight, operands.bias, operands.v, running_var,
                      options.as_list(), eps, dtype, options.negative_slope);
}

Tensor group_norm(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, std::optional<std::string_view> activation,
                  MaybeDType out_dtype, std::optional<double> negative_slope) {
  check_norm_operand("input", input);
  check_has_channels(input);
  check_groups(input, groups);
  const ImageOperands operands = {input, weight, bias};
  check_parameters(operands);
  const ImageOptions options = {.formula = ImageFormula::group_norm,
                                .gate = gate_with_slope_named(activation),
                                .groups = groups,
                                .negative_slope = negative_slope.value_or(kUsualSlope)};
  const at::ScalarType dtype = checked_out_dtype(out_dtype, input, autocast_widens("group_norm"));
  if (has_kernels(dtype) && image_kernels_serve(operands))
    return std::get<0>(run_image_kernels(operands, std::nullopt, options, eps, dtype));
  return CompositeImageNorm(operands, options, eps).output(std::nullopt).to(dtype);
}

// Toward the mean over the samples of `found`, which is (N, C).
void move_running(const MaybeTensor& running, const Tensor& found, double momentum) {
  if (!present(running)) return;
  const at::NoGradGuard only_values;
  running->copy_(running->to(found.scalar_type()) * (1 - momentum) + found.mean(0) * momentum);
}

// With the running statistics, an instance norm is PyTorch's batch norm in evaluation.
Tensor normalize_by_running(const ImageOperands& operands, const Tensor& mean,
                            const Tensor& variance, const ImageOptions& options, double eps,
                            at::ScalarType dtype) {
  const at::ScalarType working = working_dtype(operands.input);
  const auto widened = [&](const MaybeTensor& each) {
    return present(each) ? each->to(working) : Tensor();
  };
  const bool rounds_once = options.gate == Gate::none && dtype == operands.input.scalar_type();
  return options
      .activated(at::batch_norm(rounds_once ? operands.input : widened(operands.input),
                                widened(operands.weight), widened(operands.bias), widened(mean),
                                widened(variance), false, 0, eps, false))
      .to(dtype);
}

Tensor instance_norm(const Tensor& input, const MaybeTensor& running_mean,
                     const MaybeTensor& running_var, const MaybeTensor& weight,
                     const MaybeTensor& bias, bool use_input_stats, double momentum, double eps,
                     MaybeName activation, MaybeDType out_dtype,
                     std::optional<double> negative_slope) {
  check_norm_operand("input", input);
  check_has_channels(input);
  const ImageOperands operands = {input, weight, bias};
  check_parameters(operands);
  check_for_each_channel("running_mean", running_mean, input);
  check_for_each_channel("running_var", running_var, input);
  const ImageOptions options = {.formula = ImageFormula::group_norm,
                                .gate = gate_with_slope_named(activation),
                                .negative_slope = negative_slope.value_or(kUsualSlope)};
  const at::ScalarType dtype =
      checked_out_dtype(out_dtype, input, autocast_widens("instance_norm"));
  if (!use_input_stats) {
    TORCH_CHECK(present(running_mean) && present(running_var),
                "foldnorm: use_input_stats is False, which needs running_mean and running_var");
    return normalize_by_running(operands, *running_mean, *running_var, options, eps, dtype);
  }
  const c10::SymInt positions = c10::multiply_integers(input.sym_sizes().slice(2));
  TORCH_CHECK_VALUE(!is_surely(positions, 1), "foldnorm: input has shape ", input.sym_sizes(),
                    ", but an instance norm needs more than 1 spatial element");

  const bool is_fused = has_kernels(dtype) && image_kernels_serve(operands);
  const auto [output, statistics] =
      is_fused ? run_image_kernels(operands, std::nullopt, options, eps, dtype)
               : OutputAndStatistics(
                     CompositeImageNorm(operands, options, eps).output(std::nullopt).to(dtype), {});
  if ((!present(running_mean) && !present(running_var)) || is_surely(input.sym_numel(), 0))
    return output;
  const auto [variance, mean] =
      is_fused ? std::tuple((statistics.select(2, 1).pow(-2) - eps).clamp_min(0),
                            statistics.select(2, 0))
               : at::var_mean(input.detach().to(working_dtype(input)).flatten(2),
                              at::IntArrayRef{2}, false, false);
  move_running(running_mean, mean, momentum);
  move_running(running_var, variance * at::Scalar(positions) / at::Scalar(positions - 1), momentum);
  return output;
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
    return std::get<0>(
        run_image_kernels(operands, std::nullopt, options, eps, input.scalar_type()));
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
      return std::get<0>(
          run_image_kernels(operands, running_var, options, eps, input.scalar_type()));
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
  library.impl("instance_norm", instance_norm);
  library.impl("evo_norm_s", evo_norm_s);
  library.impl("evo_norm_b", evo_norm_b);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? "
      "activation, ScalarType? out_dtype, float? negative_slope=None) -> Tensor");
  define_operator(
      library,
      "instance_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? "
      "weight, "
      "Tensor? bias, bool use_input_stats, float momentum, float eps, str? activation, ScalarType? "
      "out_dtype, float? negative_slope=None) -> Tensor");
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
      "running_var, int[] options, float eps, ScalarType out_dtype, float negative_slope=0.01) -> "
      "(Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_update(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, int[] options, float eps, float momentum) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor? v, Tensor statistics, int[] options, bool[4] wanted, float negative_slope=0.01) -> "
      "Tensor[]");
}

TORCH_LIBRARY_IMPL(foldnorm, CompositeImplicitAutograd, library) { implement_image_norms(library); }
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchBatchedDecomposition, library) {
  implement_image_norms(library);
}
// They may write to running statistics, so functionalize must meet the steps and not the whole.
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchDynamicLayerFrontMode, library) {
  library.impl("instance_norm", instance_norm);
  library.impl("evo_norm_b", evo_norm_b);
}

}  // namespace foldnorm::binding
