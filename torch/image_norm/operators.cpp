// The image norms as users call them: checks, and the choice of kernel or composite form.
#include <torch/library.h>

#include "common/norm_checks.h"
#include "image_norm/composite.h"

namespace foldnorm::binding {
namespace {

void check_parameters(const ImageOperands& operands) {
  const Tensor& input = operands.input;
  check_for_each_channel("weight", operands.weight, input);
  check_for_each_channel("bias", operands.bias, input);
  check_for_each_channel("v", operands.v, input);
  if (present(operands.input_bias)) check_side("input_bias", *operands.input_bias, input);
  if (present(operands.scale)) check_side("scale", *operands.scale, input);
  if (present(operands.shift)) check_side("shift", *operands.shift, input);
  check_companion("residual", operands.residual, input, "the input's shape", input.sym_sizes());
}

bool image_kernels_serve(const ImageOperands& operands) {
  const auto& [input, weight, bias, v, input_bias, scale, shift, residual] = operands;
  return kernels_serve(input, weight, bias, v, input_bias, scale, shift, residual) &&
         !is_surely(input.sym_numel(), 0) &&
         input.sym_size(1) <= std::numeric_limits<std::int32_t>::max();
}

bool kernels_take_running(const MaybeTensor& statistic) {
  return kernels_take(statistic) && !records_gradients(statistic);
}

OutputAndStatistics run_image_kernels(const ImageOperands& operands, const MaybeTensor& running_var,
                                      const ImageOptions& options, double eps, at::ScalarType dtype,
                                      const MaybeTensor& running_mean = {}) {
  static const auto forward = find_operator<ImageForwardOp>("foldnorm::_image_norm_forward");
  return forward.call(operands.input, operands.weight, operands.bias, operands.v, running_var,
                      options.as_list(), eps, dtype, options.negative_slope, running_mean,
                      operands.input_bias, operands.scale, operands.shift, operands.residual);
}

// A call of GroupNorm, InstanceNorm or BatchNorm, with its operands checked.
struct GatedNormCall {
  // `is_widened`: by autocast, if it were PyTorch's operator.
  GatedNormCall(const ImageOperands& operands, ImageFormula formula, MaybeName activation,
                std::optional<double> negative_slope, MaybeDType out_dtype, bool is_widened)
      : options{.formula = formula,
                .gate = gate_with_slope_named(activation),
                .negative_slope = negative_slope.value_or(kUsualSlope)} {
    check_norm_operand("input", operands.input);
    check_has_channels(operands.input);
    check_parameters(operands);
    dtype = checked_out_dtype(out_dtype, operands.input, is_widened);
    if (!out_dtype && present(operands.residual))
      dtype = at::promote_types(dtype, operands.residual->scalar_type());
    is_fused = has_kernels(dtype) && image_kernels_serve(operands);
  }

  ImageOptions options;
  at::ScalarType dtype;
  bool is_fused;
};

Tensor group_norm(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, MaybeName activation, MaybeDType out_dtype,
                  std::optional<double> negative_slope, const MaybeTensor& input_bias,
                  const MaybeTensor& residual, const MaybeTensor& scale, const MaybeTensor& shift) {
  const ImageOperands operands = {input, weight, bias, {}, input_bias, scale, shift, residual};
  GatedNormCall call(operands, ImageFormula::group_norm, activation, negative_slope, out_dtype,
                     autocast_widens("group_norm"));
  check_groups(input, groups);
  call.options.groups = groups;
  if (call.is_fused)
    return std::get<0>(run_image_kernels(operands, std::nullopt, call.options, eps, call.dtype));
  return CompositeImageNorm(operands, call.options, eps).output(std::nullopt).to(call.dtype);
}

void move_running(const MaybeTensor& running, const Tensor& found, double momentum) {
  if (!present(running)) return;
  const at::NoGradGuard only_values;
  running->copy_(running->to(found.scalar_type()) * (1 - momentum) + found * momentum);
}

void check_running(const Tensor& input, const MaybeTensor& mean, const MaybeTensor& variance,
                   bool measures, const char* name) {
  check_for_each_channel("running_mean", mean, input);
  check_for_each_channel("running_var", variance, input);
  TORCH_CHECK(measures || (present(mean) && present(variance)), "foldnorm: ", name,
              " is False, which needs running_mean and running_var");
}

Tensor normalize_by_running(const ImageOperands& operands, const Tensor& mean,
                            const Tensor& variance, GatedNormCall call, double eps) {
  call.options.formula = ImageFormula::batch_norm;
  call.options.training = false;
  if (call.is_fused && kernels_take_running(mean) && kernels_take_running(variance))
    return std::get<0>(run_image_kernels(operands, variance, call.options, eps, call.dtype, mean));
  const at::ScalarType working = working_dtype(operands.input);
  return CompositeImageNorm(operands, call.options, eps)
      .output(at::stack({mean.to(working), (variance.to(working) + eps).rsqrt()}, 1))
      .to(call.dtype);
}

Tensor instance_norm(const Tensor& input, const MaybeTensor& running_mean,
                     const MaybeTensor& running_var, const MaybeTensor& weight,
                     const MaybeTensor& bias, bool use_input_stats, double momentum, double eps,
                     MaybeName activation, MaybeDType out_dtype,
                     std::optional<double> negative_slope, const MaybeTensor& input_bias,
                     const MaybeTensor& residual) {
  const ImageOperands operands = {input, weight, bias, {}, input_bias, {}, {}, residual};
  const GatedNormCall call(operands, ImageFormula::group_norm, activation, negative_slope,
                           out_dtype, autocast_widens("instance_norm"));
  check_running(input, running_mean, running_var, use_input_stats, "use_input_stats");
  if (!use_input_stats)
    return normalize_by_running(operands, *running_mean, *running_var, call, eps);
  const c10::SymInt positions = c10::multiply_integers(input.sym_sizes().slice(2));
  TORCH_CHECK_VALUE(!is_surely(positions, 1), "foldnorm: input has shape ", input.sym_sizes(),
                    ", but an instance norm needs more than 1 spatial element");

  const auto composite = [&] { return CompositeImageNorm(operands, call.options, eps); };
  const auto [output, statistics] =
      call.is_fused ? run_image_kernels(operands, std::nullopt, call.options, eps, call.dtype)
                    : OutputAndStatistics(composite().output(std::nullopt).to(call.dtype), {});
  if ((!present(running_mean) && !present(running_var)) || is_surely(input.sym_numel(), 0))
    return output;
  const auto [variance, mean] =
      call.is_fused
          ? std::tuple((statistics.select(2, 1).pow(-2) - eps).clamp_min(0) *
                           at::Scalar(positions) / at::Scalar(positions - 1),
                       statistics.select(2, 0))
          : at::var_mean(composite().input().detach(), at::IntArrayRef{2, 3}, true, false);
  move_running(running_mean, mean.mean(0), momentum);
  move_running(running_var, variance.mean(0), momentum);
  return output;
}

Tensor batch_norm(const Tensor& input, const MaybeTensor& running_mean,
                  const MaybeTensor& running_var, const MaybeTensor& weight,
                  const MaybeTensor& bias, bool training, double momentum, double eps,
                  MaybeName activation, MaybeDType out_dtype, std::optional<double> negative_slope,
                  const MaybeTensor& input_bias, const MaybeTensor& residual) {
  const ImageOperands operands = {input, weight, bias, {}, input_bias, {}, {}, residual};
  const GatedNormCall call(operands, ImageFormula::batch_norm, activation, negative_slope,
                           out_dtype, autocast_widens("batch_norm"));
  check_running(input, running_mean, running_var, training, "training");
  if (!training) return normalize_by_running(operands, *running_mean, *running_var, call, eps);
  const c10::SymInt count = input.sym_size(0) * c10::multiply_integers(input.sym_sizes().slice(2));
  TORCH_CHECK_VALUE(
      !is_surely(count, 1),
      "foldnorm: Expected more than 1 value per channel when training, got input size ",
      input.sym_sizes());
  TORCH_CHECK_VALUE(present(running_mean) == present(running_var),
                    "foldnorm: running_mean and running_var must both be tensors, or both None");

  if (call.is_fused && !present(running_mean))
    return std::get<0>(run_image_kernels(operands, std::nullopt, call.options, eps, call.dtype));
  if (call.is_fused && kernels_take_running(running_mean) && kernels_take_running(running_var)) {
    static const auto update = find_operator<BatchUpdateOp>("foldnorm::_batch_norm_update");
    return std::get<0>(update.call(input, weight, bias, running_mean.value(), running_var.value(),
                                   call.options.as_list(), eps, momentum, call.dtype,
                                   call.options.negative_slope, input_bias, residual));
  }
  const CompositeImageNorm composite(operands, call.options, eps);
  if (present(running_mean) && !is_surely(input.sym_numel(), 0)) {
    const auto [variance, mean] =
        at::var_mean(composite.input().detach(), at::IntArrayRef{0, 2, 3}, true, false);
    move_running(running_mean, mean, momentum);
    move_running(running_var, variance, momentum);
  }
  return composite.output(std::nullopt).to(call.dtype);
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
  if (image_kernels_serve(operands) && kernels_take_running(running_var)) {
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
    move_running(running_var, composite.input().detach().var({0, 2, 3}, true, false), momentum);
  }
  return composite.output((variance + eps).sqrt()).to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? "
      "activation, ScalarType? out_dtype, float? negative_slope=None, Tensor? input_bias=None, "
      "Tensor? residual=None, Tensor? scale=None, Tensor? shift=None) -> Tensor");
  define_operator(
      library,
      "instance_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? "
      "weight, Tensor? bias, bool use_input_stats, float momentum, float eps, str? activation, "
      "ScalarType? out_dtype, float? negative_slope=None, Tensor? input_bias=None, "
      "Tensor? residual=None) -> Tensor");
  define_operator(
      library,
      "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, "
      "Tensor? bias, bool training, float momentum, float eps, str? activation, ScalarType? "
      "out_dtype, float? negative_slope=None, Tensor? input_bias=None, Tensor? residual=None) -> "
      "Tensor");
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
      "running_var, int[] options, float eps, ScalarType out_dtype, float negative_slope=0.01, "
      "Tensor? running_mean=None, Tensor? input_bias=None, Tensor? scale=None, Tensor? shift=None, "
      "Tensor? residual=None) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_batch_norm_update(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, "
      "Tensor(b!) running_var, int[] options, float eps, float momentum, ScalarType out_dtype, "
      "float negative_slope, Tensor? input_bias, Tensor? residual) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_update(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, int[] options, float eps, float momentum) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_image_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor? v, Tensor statistics, int[] options, bool[4] wanted, float negative_slope=0.01, "
      "Tensor? input_bias=None, Tensor? scale=None, Tensor? shift=None, "
      "bool[3] wanted_sides=[False, False, False], Tensor? output_or_residual=None) -> Tensor[]");
  implement_composite(library, "group_norm", group_norm);
  implement_composite(library, "instance_norm", instance_norm);
  implement_composite(library, "batch_norm", batch_norm);
  implement_composite(library, "evo_norm_s", evo_norm_s);
  implement_composite(library, "evo_norm_b", evo_norm_b);
}
// They may write to running statistics, so functionalize must meet the steps and not the whole.
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchDynamicLayerFrontMode, library) {
  library.impl("instance_norm", instance_norm);
  library.impl("batch_norm", batch_norm);
  library.impl("evo_norm_b", evo_norm_b);
}

}  // namespace foldnorm::binding
