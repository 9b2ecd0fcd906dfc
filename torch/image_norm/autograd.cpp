// Connects the image norms' kernels to autograd.
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "image_norm/composite.h"

namespace foldnorm::binding {
namespace {

// Differentiates the composite form, so that the gradients have derivatives in turn.
Tensors composite_image_gradients(const Tensor& grad, const Tensors& saved,
                                  const ImageOptions& options, double eps,
                                  std::array<bool, 4> wanted) {
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // Views, since one tensor may be two operands, or depend on another.
  Tensors own(wanted.size());
  Tensors leaves;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    own[i] = wanted[i] ? saved[i].alias() : saved[i];
    if (wanted[i]) leaves.push_back(own[i]);
  }
  const ImageOperands operands = {own[0], maybe(own[1]), maybe(own[2]), maybe(own[3])};
  const CompositeImageNorm composite(operands, options, eps);
  MaybeTensor floor;
  if (has_batch_statistics(options.formula)) {
    floor = options.training ? (composite.batch_variance() + eps).sqrt()
                             : saved.back().select(0, -1).select(1, 1);
  }
  return torch::autograd::grad({composite.output(floor)}, leaves, {grad}, keeps_graph, keeps_graph,
                               true);
}

struct FusedImageNorm : torch::autograd::Function<FusedImageNorm> {
  static constexpr bool is_traceable = true;  // by compiled autograd
  // The options, eps and the slope, in one entry since each costs a hash table's node.
  using Saved = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                           double, double>;
  using Run = c10::function_ref<OutputAndStatistics()>;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input,
                        const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& v,
                        at::IntArrayRef options, double eps, double slope, Run run,
                        Tensor* statistics) {
    Tensor output;
    std::tie(output, *statistics) = run();
    context->save_for_backward({input, weight.value_or(Tensor()), bias.value_or(Tensor()),
                                v.value_or(Tensor()), *statistics});
    context->saved_data["settings"] =
        Saved(options[0], options[1], options[2], options[3], options[4], eps, slope);
    return output;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const Tensors saved =
        saved_tensors(*context, grads, {"input", "weight", "bias", "v", "statistics"});
    std::array<std::int64_t, 5> options = {};
    double eps = 0;
    double slope = 0;
    std::tie(options[0], options[1], options[2], options[3], options[4], eps, slope) =
        context->saved_data["settings"].to<Saved>();
    std::array<bool, 4> wanted = {};
    std::size_t edge = 0;  // absent operands have none
    for (std::size_t i = 0; i < wanted.size(); ++i)
      wanted[i] = saved[i].defined() && context->needs_input_grad(edge++);

    Tensors found;
    if (at::GradMode::is_enabled() || !kernels_serve(grads[0])) {
      found = composite_image_gradients(grads[0], saved, ImageOptions::from_list(options, slope),
                                        eps, wanted);
    } else {
      static const auto backward = find_operator<ImageBackwardOp>("foldnorm::_image_norm_backward");
      const at::AutoDispatchBelowADInplaceOrView below;
      found = backward.call(grads[0], saved[0], maybe(saved[1]), maybe(saved[2]), maybe(saved[3]),
                            saved[4], options, wanted, slope);
    }
    Tensors all(9);  // one for each argument
    auto next = found.begin();
    for (std::size_t i = 0; i < wanted.size(); ++i) {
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
  const auto& [input, weight, bias, v] = operands;
  if (!records_gradients(input, weight, bias, v)) return run();
  Tensor statistics;
  Tensor output = FusedImageNorm::apply(input, weight, bias, v, options, eps, slope,
                                        FusedImageNorm::Run(run), &statistics);
  return {std::move(output), std::move(statistics)};
}

OutputAndStatistics image_forward_with_autograd(const Tensor& input, const MaybeTensor& weight,
                                                const MaybeTensor& bias, const MaybeTensor& v,
                                                const MaybeTensor& running_var,
                                                at::IntArrayRef options, double eps,
                                                at::ScalarType out_dtype, double slope) {
  static const auto forward = find_operator<ImageForwardOp>("foldnorm::_image_norm_forward");
  return with_image_autograd({input, weight, bias, v}, options, eps, slope, [&] {
    return forward.call(input, weight, bias, v, running_var, options, eps, out_dtype, slope);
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

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_image_norm_forward", image_forward_with_autograd);
  library.impl("_image_norm_update", image_update_with_autograd);
}

}  // namespace foldnorm::binding
