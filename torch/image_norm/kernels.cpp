// Allocates the image norms' results and runs the core. On the meta device it only allocates.
#include <torch/library.h>

#include "common/norm_checks.h"
#include "common/volume.h"
#include "image_norm/composite.h"

namespace foldnorm::binding {
namespace {

// The problem, and the tensors that it points into.
class ImageProblem {
 public:
  ImageProblem(const ImageOperands& operands, const ImageOptions& options, double eps)
      : input_(operands.input, memory_format_of(operands.input)),
        weight_(operands.weight, 1),
        bias_(operands.bias, 1),
        v_(operands.v, 1),
        problem_{.formula = options.formula,
                 .gate = options.gate,
                 .spread = options.spread,
                 .training = options.training,
                 .samples = operands.input.size(0),
                 .channels = static_cast<int>(operands.input.size(1)),
                 .positions = positions_of(operands.input),
                 .groups = static_cast<int>(options.groups_of(operands.input).expect_int()),
                 .input = input_.volume(),
                 .weight = weight_.vector(),
                 .bias = bias_.vector(),
                 .v = v_.vector(),
                 .eps = static_cast<float>(eps),
                 .negative_slope = static_cast<float>(options.negative_slope)} {}

  const ImageNorm& operator*() const { return problem_; }

 private:
  InputVolume input_;
  InputRows weight_;
  InputRows bias_;
  InputRows v_;
  ImageNorm problem_;
};

c10::SymIntArrayRef channels_of(const Tensor& input) { return input.sym_sizes().slice(1, 1); }

ImageOperands checked_images(const KernelOperands& checked, const ImageOperands& given,
                             const ImageOptions& options) {
  const Tensor input = checked.floating("input", given.input);
  check_has_channels(input);
  if (options.groups != 0) check_groups(input, options.groups);
  TORCH_CHECK(input.sym_size(1) <= std::numeric_limits<std::int32_t>::max(), "foldnorm: input has ",
              input.sym_size(1), " channels, but must have fewer than 2^31");
  TORCH_CHECK(options.spread == Spread::deviation || options.formula == ImageFormula::evo_norm_s,
              "foldnorm: options has a spread, but its formula has none to choose");
  TORCH_CHECK(options.gate != Gate::leaky_relu || options.formula == ImageFormula::group_norm,
              "foldnorm: options has leaky_relu, but its formula does not");
  return {input, checked.floating("weight", given.weight, channels_of(input)),
          checked.floating("bias", given.bias, channels_of(input)),
          checked.floating("v", given.v, channels_of(input))};
}

// Their last row is the batch's, if the formula has one.
std::array<c10::SymInt, 3> image_statistics_shape(const Tensor& input,
                                                  const ImageOptions& options) {
  const c10::SymInt rows =
      options.spread == Spread::none
          ? 0
          : input.sym_size(0) + (has_batch_statistics(options.formula) ? 1 : 0);
  return {rows, options.groups_of(input), 2};
}

// It moves running_var only if there is a momentum.
OutputAndStatistics normalize_image(const ImageOperands& given, const MaybeTensor& running_var,
                                    const ImageOptions& options, double eps,
                                    std::optional<double> momentum, at::ScalarType out_dtype) {
  const KernelOperands checked("input", given.input);
  const ImageOperands operands = checked_images(checked, given, options);
  const MaybeTensor readable_var =
      checked.floating("running_var", running_var, channels_of(operands.input));
  TORCH_CHECK(readable_var || !momentum, "foldnorm: running_var must be a tensor, got None");
  check_kernel_dtype("out_dtype", out_dtype);

  const Tensor output = image_like(operands.input, out_dtype);
  const Tensor statistics =
      allocate(image_statistics_shape(operands.input, options), operands.input, at::kFloat);
  if (operands.input.is_meta()) return {output, statistics};
  if (operands.input.numel() == 0) return {output, statistics.zero_()};
  const bool is_used = readable_var && (momentum || !options.training);
  const Tensor variance = is_used ? readable_var->contiguous() : Tensor();
  const ImageProblem problem(operands, options, eps);
  run_beside(operands.input,
             ImageNormForward{*problem, output_volume(output), floats_of(statistics),
                              output_vector(variance), static_cast<float>(momentum.value_or(0))},
             Direction::forward);
  if (momentum && !variance.is_same(running_var.value())) running_var->copy_(variance);
  return {output, statistics};
}

OutputAndStatistics image_forward(const Tensor& input, const MaybeTensor& weight,
                                  const MaybeTensor& bias, const MaybeTensor& v,
                                  const MaybeTensor& running_var, at::IntArrayRef options,
                                  double eps, at::ScalarType out_dtype, double negative_slope) {
  return normalize_image({input, weight, bias, v}, running_var,
                         ImageOptions::from_list(options, negative_slope), eps, std::nullopt,
                         out_dtype);
}

OutputAndStatistics image_update(const Tensor& input, const MaybeTensor& weight,
                                 const MaybeTensor& bias, const MaybeTensor& v,
                                 const Tensor& running_var, at::IntArrayRef options, double eps,
                                 double momentum) {
  return normalize_image({input, weight, bias, v}, running_var, ImageOptions::from_list(options),
                         eps, momentum, input.scalar_type());
}

Tensors image_backward(const Tensor& given_grad_output, const Tensor& given_input,
                       const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& v,
                       const Tensor& given_statistics, at::IntArrayRef list,
                       std::array<bool, 4> wanted, double negative_slope) {
  const ImageOptions options = ImageOptions::from_list(list, negative_slope);
  const KernelOperands checked("input", given_input);
  const ImageOperands operands = checked_images(checked, {given_input, weight, bias, v}, options);
  const Tensor& input = operands.input;
  const Tensor grad_output = checked.floating("grad_output", given_grad_output, input.sym_sizes());
  const Tensor statistics =
      checked.float32("statistics", given_statistics, image_statistics_shape(input, options));

  const auto gradient = [&](int operand, const char* name, const MaybeTensor& parameter) {
    if (!wanted[operand]) return Tensor();
    TORCH_CHECK(present(parameter), "foldnorm: the gradient of ", name,
                " is wanted, but it is None");
    return allocate(parameter->sym_sizes(), input, parameter->scalar_type());
  };
  const Tensor grad_input = wanted[0] ? image_like(input, input.scalar_type()) : Tensor();
  const Tensor grad_weight = gradient(1, "weight", weight);
  const Tensor grad_bias = gradient(2, "bias", bias);
  const Tensor grad_v = gradient(3, "v", v);
  Tensors gradients = defined_among({grad_input, grad_weight, grad_bias, grad_v});
  if (input.is_meta()) return gradients;
  if (input.numel() == 0) {
    for (const Tensor& each : gradients) each.zero_();
    return gradients;
  }
  const ImageProblem problem(operands, options, 0);
  const InputVolume incoming(grad_output, memory_format_of(input));
  const Tensor saved = statistics.contiguous();
  run_beside(input,
             ImageNormBackward{*problem, saved.const_data_ptr<float>(), incoming.volume(),
                               output_volume(grad_input), output_vector(grad_weight),
                               output_vector(grad_bias), output_vector(grad_v)},
             Direction::backward);
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_image_norm_forward", image_forward);
  library.impl("_image_norm_update", image_update);
  library.impl("_image_norm_backward", image_backward);
}

}  // namespace foldnorm::binding
