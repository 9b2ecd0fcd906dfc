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
      : input_bias(operands.input_bias, operands.input),
        scale(operands.scale, operands.input),
        shift(operands.shift, operands.input),
        input_(operands.input, memory_format_of(operands.input)),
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
                 .negative_slope = static_cast<float>(options.negative_slope),
                 .input_bias = input_bias.rows(),
                 .scale = scale.rows(),
                 .shift = shift.rows()} {}

  const ImageNorm& operator*() const { return problem_; }

  // A BatchNorm's samples are taken as one if they continue each other's rows of channels. Small
  // images then make long tiles, and leave few partial sums.
  template <class... Volumes>
  void join_samples(ImageNorm& problem, Volumes&... others) const {
    const std::int64_t positions = problem.positions;
    const auto has_rows = [&](const auto& volume) {
      const auto [sample, channel, position] = volume.strides;
      return volume.data == nullptr || ((channel == 1 || problem.channels == 1) &&
                                        (positions == 1 || sample == positions * position));
    };
    if (problem.formula != ImageFormula::batch_norm || input_bias.is_for_each_sample() ||
        scale.is_for_each_sample() || shift.is_for_each_sample() ||
        !(has_rows(problem.input) && ... && has_rows(others)))
      return;
    const auto join = [&](Strides& strides) {
      strides = {0, strides[1], strides[positions == 1 ? 0 : 2]};
    };
    (join(problem.input.strides), ..., join(others.strides));
    problem.positions *= std::exchange(problem.samples, 1);
  }

  InputSide input_bias;
  InputSide scale;
  InputSide shift;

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
  const bool is_evo_norm = !is_norm_then_gate(options.formula);
  TORCH_CHECK(options.gate != Gate::leaky_relu || !is_evo_norm,
              "foldnorm: options has leaky_relu, but its formula does not");
  const auto side = [&](const char* name, const MaybeTensor& tensor) -> MaybeTensor {
    if (!present(tensor)) return std::nullopt;
    check_side(name, *tensor, input);
    return checked.floating(name, *tensor);
  };
  return {input,
          checked.floating("weight", given.weight, channels_of(input)),
          checked.floating("bias", given.bias, channels_of(input)),
          checked.floating("v", given.v, channels_of(input)),
          side("input_bias", given.input_bias),
          side("scale", given.scale),
          side("shift", given.shift),
          checked.floating("residual", given.residual, input.sym_sizes())};
}

// Their last row is the batch's, if the formula has one.
std::array<c10::SymInt, 3> image_statistics_shape(const Tensor& input,
                                                  const ImageOptions& options) {
  c10::SymInt rows = input.sym_size(0) + (has_batch_statistics(options.formula) ? 1 : 0);
  if (options.formula == ImageFormula::batch_norm) rows = 1;
  return {options.spread == Spread::none ? 0 : rows, options.groups_of(input), 2};
}

// A running statistic as the core can write it.
class RunningStatistic {
 public:
  RunningStatistic(const char* name, const MaybeTensor& given, const KernelOperands& checked,
                   const Tensor& input, bool is_used)
      : given_(given) {
    const MaybeTensor readable = checked.floating(name, given, channels_of(input));
    if (readable && is_used && !input.is_meta()) dense_ = readable->contiguous();
  }

  [[nodiscard]] Vector vector() const { return output_vector(dense_); }

  void write_back() const {
    if (dense_.defined() && !dense_.is_same(given_.value())) given_.value().copy_(dense_);
  }

 private:
  const MaybeTensor& given_;
  Tensor dense_;
};

// It moves the running statistics only if there is a momentum.
OutputAndStatistics normalize_image(const ImageOperands& given, const MaybeTensor& running_mean,
                                    const MaybeTensor& running_var, const ImageOptions& options,
                                    double eps, std::optional<double> momentum,
                                    at::ScalarType out_dtype) {
  const KernelOperands checked("input", given.input);
  const ImageOperands operands = checked_images(checked, given, options);
  const Tensor& input = operands.input;
  const bool is_used = momentum || !options.training;
  const RunningStatistic mean("running_mean", running_mean, checked, input, is_used);
  const RunningStatistic variance("running_var", running_var, checked, input, is_used);
  TORCH_CHECK(present(running_var) || !momentum,
              "foldnorm: running_var must be a tensor, got None");
  check_kernel_dtype("out_dtype", out_dtype);

  const Tensor output = image_like(input, out_dtype);
  const Tensor statistics = allocate(image_statistics_shape(input, options), input, at::kFloat);
  if (input.is_meta()) return {output, statistics};
  if (input.numel() == 0) return {output, statistics.zero_()};
  const ImageProblem problem(operands, options, eps);
  ImageNormForward args = {*problem,
                           output_volume(output),
                           floats_of(statistics),
                           variance.vector(),
                           static_cast<float>(momentum.value_or(0)),
                           mean.vector()};
  std::optional<InputVolume> residual;
  if (operands.residual)
    args.residual = residual.emplace(InputVolume::along(input, *operands.residual)).volume();
  problem.join_samples(args.problem, args.output, args.residual);
  run_beside(input, args, Direction::forward);
  if (momentum) {
    mean.write_back();
    variance.write_back();
  }
  return {output, statistics};
}

OutputAndStatistics image_forward(const Tensor& input, const MaybeTensor& weight,
                                  const MaybeTensor& bias, const MaybeTensor& v,
                                  const MaybeTensor& running_var, at::IntArrayRef options,
                                  double eps, at::ScalarType out_dtype, double negative_slope,
                                  const MaybeTensor& running_mean, const MaybeTensor& input_bias,
                                  const MaybeTensor& scale, const MaybeTensor& shift,
                                  const MaybeTensor& residual) {
  return normalize_image({input, weight, bias, v, input_bias, scale, shift, residual}, running_mean,
                         running_var, ImageOptions::from_list(options, negative_slope), eps,
                         std::nullopt, out_dtype);
}

OutputAndStatistics image_update(const Tensor& input, const MaybeTensor& weight,
                                 const MaybeTensor& bias, const MaybeTensor& v,
                                 const Tensor& running_var, at::IntArrayRef options, double eps,
                                 double momentum) {
  return normalize_image({input, weight, bias, v}, std::nullopt, running_var,
                         ImageOptions::from_list(options), eps, momentum, input.scalar_type());
}

OutputAndStatistics batch_update(const Tensor& input, const MaybeTensor& weight,
                                 const MaybeTensor& bias, const Tensor& running_mean,
                                 const Tensor& running_var, at::IntArrayRef options, double eps,
                                 double momentum, at::ScalarType out_dtype, double negative_slope,
                                 const MaybeTensor& input_bias, const MaybeTensor& residual) {
  return normalize_image({input, weight, bias, {}, input_bias, {}, {}, residual}, running_mean,
                         running_var, ImageOptions::from_list(options, negative_slope), eps,
                         momentum, out_dtype);
}

Tensors image_backward(const Tensor& given_grad_output, const Tensor& given_input,
                       const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& v,
                       const Tensor& given_statistics, at::IntArrayRef list,
                       std::array<bool, 4> wanted, double negative_slope,
                       const MaybeTensor& input_bias, const MaybeTensor& scale,
                       const MaybeTensor& shift, std::array<bool, 3> wanted_sides,
                       const MaybeTensor& output_or_residual) {
  const ImageOptions options = ImageOptions::from_list(list, negative_slope);
  const KernelOperands checked("input", given_input);
  const ImageOperands operands = checked_images(
      checked, {given_input, weight, bias, v, input_bias, scale, shift, output_or_residual},
      options);
  const Tensor& input = operands.input;
  const MaybeTensor& kept = operands.residual;
  const Tensor grad_output = checked.floating("grad_output", given_grad_output, input.sym_sizes());
  const Tensor statistics =
      checked.float32("statistics", given_statistics, image_statistics_shape(input, options));

  const auto gradient = [&](bool is_wanted, const char* name, const MaybeTensor& parameter) {
    if (!is_wanted) return Tensor();
    TORCH_CHECK(present(parameter), "foldnorm: the gradient of ", name,
                " is wanted, but it is None");
    return allocate(parameter->sym_sizes(), input, parameter->scalar_type());
  };
  const Tensor grad_input = wanted[0] ? image_like(input, input.scalar_type()) : Tensor();
  const Tensor grad_weight = gradient(wanted[1], "weight", weight);
  const Tensor grad_bias = gradient(wanted[2], "bias", bias);
  const Tensor grad_v = gradient(wanted[3], "v", v);
  const Tensor grad_input_bias = gradient(wanted_sides[0], "input_bias", input_bias);
  const Tensor grad_scale = gradient(wanted_sides[1], "scale", scale);
  const Tensor grad_shift = gradient(wanted_sides[2], "shift", shift);
  // Autograd converts it, if the residual's dtype is not the output's.
  const Tensor grad_residual = kept ? image_like(input, grad_output.scalar_type()) : Tensor();
  Tensors gradients = defined_among({grad_input, grad_weight, grad_bias, grad_v, grad_input_bias,
                                     grad_scale, grad_shift, grad_residual});
  if (input.is_meta()) return gradients;
  if (input.numel() == 0) {
    for (const Tensor& each : gradients) each.zero_();
    return gradients;
  }
  const ImageProblem problem(operands, options, 0);
  const InputVolume incoming = kept ? InputVolume::along(input, grad_output)
                                    : InputVolume(grad_output, memory_format_of(input));
  const Tensor saved = statistics.contiguous();
  ImageNormBackward args = {.problem = *problem,
                            .statistics = saved.const_data_ptr<float>(),
                            .grad_output = incoming.volume(),
                            .grad_input = output_volume(grad_input),
                            .grad_weight = output_vector(grad_weight),
                            .grad_bias = output_vector(grad_bias),
                            .grad_v = output_vector(grad_v),
                            .grad_input_bias = problem.input_bias.gradient(grad_input_bias),
                            .grad_scale = problem.scale.gradient(grad_scale),
                            .grad_shift = problem.shift.gradient(grad_shift),
                            .grad_residual = output_volume(grad_residual)};
  std::optional<InputVolume> known;
  if (kept) args.output_or_residual = known.emplace(InputVolume::along(input, *kept)).volume();
  problem.join_samples(args.problem, args.grad_output, args.grad_input, args.output_or_residual,
                       args.grad_residual);
  run_beside(input, args, Direction::backward);
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_image_norm_forward", image_forward);
  library.impl("_image_norm_update", image_update);
  library.impl("_batch_norm_update", batch_update);
  library.impl("_image_norm_backward", image_backward);
}

}  // namespace foldnorm::binding
