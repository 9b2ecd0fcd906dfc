// Connects the losses' kernels to autograd.
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "loss/composite.h"

namespace foldnorm::binding {
namespace {

std::tuple<Tensor, Tensor> loss_below_autograd(const Tensor& input, const Tensor& target,
                                               const MaybeTensor& weight, at::IntArrayRef options,
                                               double eps) {
  static const auto forward = find_operator<LossForwardOp>("foldnorm::_overlap_loss_forward");
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward.call(input, target, weight, options, eps);
}

// By the input (0) or the target (1).
Tensor composite_loss_gradient(const Tensor& grad, const Tensors& saved, at::IntArrayRef options,
                               double eps, int which) {
  const bool is_differentiable = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // An alias, since the other tensor may be the same or depend on this one.
  std::array operands = {saved[0], saved[1]};
  operands[which] = operands[which].alias();
  const Tensor loss = composite_loss(operands[0], operands[1], maybe(saved[2]),
                                     LossOptions::from_list(options), eps);
  return torch::autograd::grad({loss}, {operands[which]}, {grad}, std::nullopt,
                               is_differentiable)[0];
}

struct FusedLoss : torch::autograd::Function<FusedLoss> {
  static constexpr bool is_traceable = true;  // by compiled autograd

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input,
                        const Tensor& target, const MaybeTensor& weight, at::IntArrayRef options,
                        double eps, Tensor* sums) {
    Tensor loss;
    std::tie(loss, *sums) = loss_below_autograd(input, target, weight, options, eps);
    context->save_for_backward({input, target, weight.value_or(Tensor()), *sums});
    context->saved_data["options"] = options;
    save_eps(*context, eps);
    return loss;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const Tensors saved = saved_tensors(*context, grads, {"input", "target", "weight", "sums"});
    const at::DimVector options = context->saved_data["options"].toDimVector();
    const double eps = saved_eps(*context);
    Tensors found(6);
    for (const int which : {0, 1}) {
      if (!context->needs_input_grad(which)) continue;
      if (at::GradMode::is_enabled() || !kernels_serve(grads[0])) {
        found[which] = composite_loss_gradient(grads[0], saved, options, eps, which);
        continue;
      }
      static const auto backward =
          find_operator<LossBackwardOp>("foldnorm::_overlap_loss_backward");
      const at::AutoDispatchBelowADInplaceOrView below;
      found[which] = backward.call(grads[0], saved[0], saved[1], maybe(saved[2]), saved[3], options,
                                   eps, which == 1);
    }
    return found;
  }
};

std::tuple<Tensor, Tensor> loss_with_autograd(const Tensor& input, const Tensor& target,
                                              const MaybeTensor& weight, at::IntArrayRef options,
                                              double eps) {
  if (!records_gradients(input, target))
    return loss_below_autograd(input, target, weight, options, eps);
  Tensor sums;
  Tensor loss = FusedLoss::apply(input, target, weight, options, eps, &sums);
  return {std::move(loss), std::move(sums)};
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_overlap_loss_forward", loss_with_autograd);
}

}  // namespace foldnorm::binding
