// Connects the image norms' kernels to autograd.
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "image_norm/composite.h"

namespace foldnorm::binding {
namespace {

// The places of the operands, among the arguments and the saved tensors.
constexpr std::size_t kImageOperands = 8;
constexpr std::size_t kResidual = 7;
using WantedOfImage = std::array<bool, kImageOperands>;

// What a backward pass has of the forward pass. In the residual's place is nothing if there was no
// gate, and the output if that tells the gate.
struct SavedImage {
  std::array<Tensor, kImageOperands> tensors;
  Tensor statistics;
  ImageOptions options;
  double eps;

  [[nodiscard]] MaybeTensor operator[](std::size_t i) const { return maybe(tensors[i]); }
};

// Differentiates the composite form, so that the gradients have derivatives in turn.
Tensors composite_image_gradients(Tensor grad, SavedImage saved, WantedOfImage wanted) {
  ImageOptions& options = saved.options;
  Tensor& kept = saved.tensors[kResidual];
  if (kept.defined() && options.output_tells_gate()) {
    grad = options.gate == Gate::relu
               ? at::threshold_backward(grad, kept, 0)
               : at::leaky_relu_backward(grad, kept, options.negative_slope, true);
    options.gate = Gate::none;
    kept = Tensor();
  }
  const bool passes_on = wanted[kResidual] && !kept.defined();
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // Views, since one tensor may be two operands, or depend on another.
  Tensors leaves;
  for (std::size_t i = 0; i < kImageOperands; ++i) {
    Tensor& each = saved.tensors[i];
    if (wanted[i] && each.defined()) leaves.push_back(each = each.alias());
  }
  const ImageOperands operands = {saved.tensors[0], saved[1], saved[2], saved[3],
                                  saved[4],         saved[5], saved[6], saved[7]};
  const CompositeImageNorm composite(operands, options, saved.eps);
  MaybeTensor of_batch;
  if (has_batch_statistics(options.formula)) {
    of_batch = options.training ? (composite.batch_variance() + saved.eps).sqrt()
                                : saved.statistics.select(0, -1).select(1, 1);
  } else if (!options.training) {
    of_batch = saved.statistics.select(0, 0);
  }
  Tensors found;
  if (!leaves.empty()) {
    found = torch::autograd::grad({composite.output(of_batch)}, leaves, {grad}, keeps_graph,
                                  keeps_graph, true);
  }
  if (passes_on) found.push_back(grad);
  return found;
}

Tensors image_gradients_by_kernels(const Tensor& grad, const SavedImage& saved,
                                   WantedOfImage wanted) {
  static const auto backward = find_operator<ImageBackwardOp>("foldnorm::_image_norm_backward");
  const at::AutoDispatchBelowADInplaceOrView below;
  Tensors found =
      backward.call(grad, saved.tensors[0], saved[1], saved[2], saved[3], saved.statistics,
                    saved.options.as_list(), {wanted[0], wanted[1], wanted[2], wanted[3]},
                    saved.options.negative_slope, saved[4], saved[5], saved[6],
                    {wanted[4], wanted[5], wanted[6]}, saved[kResidual]);
  if (wanted[kResidual] && !saved[kResidual]) found.push_back(grad);
  return found;
}

struct FusedImageNorm : torch::autograd::Function<FusedImageNorm> {
  static constexpr bool is_traceable = true;  // by compiled autograd
  // The options, eps, the slope, and whether there is a residual. They are one entry, since each
  // costs a hash table's node.
  using Saved = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                           double, double, bool>;
  using Run = c10::function_ref<OutputAndStatistics()>;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input,
                        const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& v,
                        const MaybeTensor& input_bias, const MaybeTensor& scale,
                        const MaybeTensor& shift, const MaybeTensor& residual,
                        const ImageOptions& options, double eps, Run run, Tensor* statistics) {
    Tensor output;
    std::tie(output, *statistics) = run();
    Tensors saved = {*statistics, input, weight.value_or(Tensor()), bias.value_or(Tensor()),
                     v.value_or(Tensor())};
    if (present(input_bias) || present(scale) || present(shift) || present(residual)) {
      Tensor kept;
      if (present(residual) && options.gate != Gate::none)
        kept = options.output_tells_gate() ? output : *residual;
      saved.insert(saved.end(), {input_bias.value_or(Tensor()), scale.value_or(Tensor()),
                                 shift.value_or(Tensor()), kept});
    }
    context->save_for_backward(std::move(saved));
    const auto list = options.as_list();
    context->saved_data["settings"] = Saved(list[0], list[1], list[2], list[3], list[4], eps,
                                            options.negative_slope, present(residual));
    return output;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    Tensors tensors = saved_tensors(*context, grads,
                                    {"statistics", "input", "weight", "bias", "v", "input_bias",
                                     "scale", "shift", "the output or the residual"});
    std::array<std::int64_t, 5> list = {};
    double eps = 0;
    double slope = 0;
    bool has_residual = false;
    std::tie(list[0], list[1], list[2], list[3], list[4], eps, slope, has_residual) =
        context->saved_data["settings"].to<Saved>();
    SavedImage saved = {{}, std::move(tensors[0]), ImageOptions::from_list(list, slope), eps};
    std::move(tensors.begin() + 1, tensors.end(), saved.tensors.begin());
    WantedOfImage wanted = {};
    std::size_t edge = 0;  // absent operands have none
    for (std::size_t i = 0; i < kImageOperands; ++i) {
      wanted[i] = (i == kResidual ? has_residual : saved.tensors[i].defined()) &&
                  context->needs_input_grad(edge++);
    }

    Tensors found = at::GradMode::is_enabled() || !kernels_serve(grads[0])
                        ? composite_image_gradients(grads[0], saved, wanted)
                        : image_gradients_by_kernels(grads[0], saved, wanted);
    Tensors all(kImageOperands + 4);  // one for each argument
    auto next = found.begin();
    for (std::size_t i = 0; i < kImageOperands; ++i) {
      if (wanted[i]) all[i] = std::move(*next++);
    }
    return all;
  }
};

template <class Call>
OutputAndStatistics with_image_autograd(const ImageOperands& operands, at::IntArrayRef options,
                                        double eps, double slope, Call call) {
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call();
  };
  const auto& [input, weight, bias, v, input_bias, scale, shift, residual] = operands;
  if (!records_gradients(input, weight, bias, v, input_bias, scale, shift, residual)) return run();
  Tensor statistics;
  Tensor output = FusedImageNorm::apply(input, weight, bias, v, input_bias, scale, shift, residual,
                                        ImageOptions::from_list(options, slope), eps,
                                        FusedImageNorm::Run(run), &statistics);
  return {std::move(output), std::move(statistics)};
}

OutputAndStatistics image_forward_with_autograd(
    const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& v,
    const MaybeTensor& running_var, at::IntArrayRef options, double eps, at::ScalarType out_dtype,
    double slope, const MaybeTensor& running_mean, const MaybeTensor& input_bias,
    const MaybeTensor& scale, const MaybeTensor& shift, const MaybeTensor& residual) {
  static const auto forward = find_operator<ImageForwardOp>("foldnorm::_image_norm_forward");
  return with_image_autograd(
      {input, weight, bias, v, input_bias, scale, shift, residual}, options, eps, slope, [&] {
        return forward.call(input, weight, bias, v, running_var, options, eps, out_dtype, slope,
                            running_mean, input_bias, scale, shift, residual);
      });
}

OutputAndStatistics image_update_with_autograd(const Tensor& input, const MaybeTensor& weight,
                                               const MaybeTensor& bias, const MaybeTensor& v,
                                               const Tensor& running_var, at::IntArrayRef options,
                                               double eps, double momentum) {
  static const auto update = find_operator<ImageUpdateOp>("foldnorm::_image_norm_update");
  running_var.unsafeGetTensorImpl()->bump_version();  // autograd must learn that it changes
  return with_image_autograd({input, weight, bias, v}, options, eps, kUsualSlope, [&] {
    return update.call(input, weight, bias, v, running_var, options, eps, momentum);
  });
}

// As PyTorch's BatchNorm, it does not count its change of the running statistics. That one saves
// them, and its backward pass would refuse to run after a later call of ours.
OutputAndStatistics batch_update_with_autograd(const Tensor& input, const MaybeTensor& weight,
                                               const MaybeTensor& bias, const Tensor& running_mean,
                                               const Tensor& running_var, at::IntArrayRef options,
                                               double eps, double momentum,
                                               at::ScalarType out_dtype, double slope,
                                               const MaybeTensor& input_bias,
                                               const MaybeTensor& residual) {
  static const auto update = find_operator<BatchUpdateOp>("foldnorm::_batch_norm_update");
  return with_image_autograd(
      {input, weight, bias, {}, input_bias, {}, {}, residual}, options, eps, slope, [&] {
        return update.call(input, weight, bias, running_mean, running_var, options, eps, momentum,
                           out_dtype, slope, input_bias, residual);
      });
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_image_norm_forward", image_forward_with_autograd);
  library.impl("_image_norm_update", image_update_with_autograd);
  library.impl("_batch_norm_update", batch_update_with_autograd);
}

}  // namespace foldnorm::binding
