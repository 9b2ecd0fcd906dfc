// Allocates the image norms' results and runs the core. On the meta device it only allocates.
#include <torch/library.h>

#include "image_norm_composite.h"
#include "volume.h"

namespace foldnorm::binding {
namespace {

// The problem, and the tensors that it points into.
class ImageProblem {
 public:
  ImageProblem(const ImageOperands& operands, const ImageOptions& options, double eps)
      : input_(operands.input, operands.input.suggest_memory_format()),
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
                 .eps = static_cast<float>(eps)} {}

  const ImageNorm& operator*() const { return problem_; }

 private:
  InputVolume input_;
  InputRows weight_;
  InputRows bias_;
  InputRows v_;
  ImageNorm problem_;
};

// Their last row is the batch's, if the formula has one.
Tensor allocate_image_statistics(const Tensor& input, const ImageOptions& options) {
  const c10::SymInt rows =
      options.spread == Spread::none
          ? 0
          : input.sym_size(0) + (has_batch_statistics(options.formula) ? 1 : 0);
  return allocate({rows, options.groups_of(input), 2}, input, at::kFloat);
}

// It moves running_var only if there is a momentum.
OutputAndStatistics normalize_image(const ImageOperands& operands, const MaybeTensor& running_var,
                                    const ImageOptions& options, double eps,
                                    std::optional<double> momentum, at::ScalarType out_dtype) {
  const Tensor output = image_like(operands.input, out_dtype);
  const Tensor statistics = allocate_image_statistics(operands.input, options);
  if (operands.input.is_meta()) return {output, statistics};
  const bool is_used = present(running_var) && (momentum || !options.training);
  const Tensor variance = is_used ? running_var->contiguous() : Tensor();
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
                                  double eps, at::ScalarType out_dtype) {
  return normalize_image({input, weight, bias, v}, running_var, ImageOptions::from_list(options),
                         eps, std::nullopt, out_dtype);
}

OutputAndStatistics image_update(const Tensor& input, const MaybeTensor& weight,
                                 const MaybeTensor& bias, const MaybeTensor& v,
                                 const Tensor& running_var, at::IntArrayRef options, double eps,
                                 double momentum) {
  return normalize_image({input, weight, bias, v}, running_var, ImageOptions::from_list(options),
                         eps, momentum, input.scalar_type());
}

Tensors image_backward(const Tensor& grad_output, const Tensor& input, const MaybeTensor& weight,
                       const MaybeTensor& bias, const MaybeTensor& v, const Tensor& statistics,
                       at::IntArrayRef options, std::array<bool, 4> wanted) {
  const auto gradient = [&](int operand, const MaybeTensor& parameter) {
    return wanted[operand]
               ? allocate(parameter.value().sym_sizes(), input, parameter->scalar_type())
               : Tensor();
  };
  const Tensor grad_input = wanted[0] ? image_like(input, input.scalar_type()) : Tensor();
  const Tensor grad_weight = gradient(1, weight);
  const Tensor grad_bias = gradient(2, bias);
  const Tensor grad_v = gradient(3, v);
  if (!input.is_meta()) {
    const ImageProblem problem({input, weight, bias, v}, ImageOptions::from_list(options), 0);
    const InputVolume incoming(grad_output, input.suggest_memory_format());
    const Tensor saved = statistics.contiguous();
    run_beside(input,
               ImageNormBackward{*problem, saved.const_data_ptr<float>(), incoming.volume(),
                                 output_volume(grad_input), output_vector(grad_weight),
                                 output_vector(grad_bias), output_vector(grad_v)},
               Direction::backward);
  }
  return defined_among({grad_input, grad_weight, grad_bias, grad_v});
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_image_norm_forward", image_forward);
  library.impl("_image_norm_update", image_update);
  library.impl("_image_norm_backward", image_backward);
}

}  // namespace foldnorm::binding
