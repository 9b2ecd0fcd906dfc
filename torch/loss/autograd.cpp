// Connects the losses' kernels to autograd.
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "loss/composite.h"

namespace foldnorm::binding {
namespace {

using LossAndSums = std::tuple<Tensor, Tensor>;

// By the input (0) or the target (1).
Tensor composite_loss_gradient(const Tensor& grad, const Tensors& saved, const LossOptions& options,
                               double eps, int which) {
  const bool is_differentiable = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // An alias, since the other tensor may be the same or depend on this one.
  std::array operands = {saved[0], saved[1]};
  operands[which] = operands[which].alias();
  const Tensor loss =
      composite_loss(operands[0], operands[1], maybe(saved[2]), maybe(saved[4]), options, eps);
  return torch::autograd::grad({loss}, {operands[which]}, {grad}, std::nullopt,
                               is_differentiable)[0];
}

struct FusedLoss : torch::autograd::Function<FusedLoss> {
  static constexpr bool is_traceable = true;  // by compiled autograd
  using Run = c10::function_ref<LossAndSums()>;
  // Compiled autograd would make bare numbers symbolic, but keeps those in a tuple as constants.
  using Numbers = std::tuple<double, double, bool, double, double>;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input,
                        const Tensor& target, const MaybeTensor& weight,
                        const MaybeTensor& class_weight, const LossOptions& options, double eps,
                        Run run, Tensor* sums) {
    Tensor loss;
    std::tie(loss, *sums) = run();
    context->save_for_backward(
        {input, target, weight.value_or(Tensor()), *sums, class_weight.value_or(Tensor())});
    context->saved_data["options"] = at::IntArrayRef(options.as_list());
    context->saved_data["numbers"] = Numbers(eps, options.eps_gap, options.has_entropy,
                                             options.overlap_weight, options.entropy_weight);
    return loss;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const Tensors saved =
        saved_tensors(*context, grads, {"input", "target", "weight", "sums", "class_weight"});
    const at::DimVector list = context->saved_data["options"].toDimVector();
    LossOptions options = LossOptions::from_list(list, std::nullopt);
    double eps = 0;
    std::tie(eps, options.eps_gap, options.has_entropy, options.overlap_weight,
             options.entropy_weight) = context->saved_data["numbers"].to<Numbers>();
    Tensors found(8);
    for (const int which : {0, 1}) {
      if (!context->needs_input_grad(which)) continue;
      if (at::GradMode::is_enabled() || !kernels_serve(grads[0]) ||
          (which == 1 && options.has_entropy)) {
        found[which] = composite_loss_gradient(grads[0], saved, options, eps, which);
        continue;
      }
      static const auto backward =
          find_operator<LossBackwardOp>("foldnorm::_overlap_loss_backward");
      const at::AutoDispatchBelowADInplaceOrView below;
      found[which] = backward.call(grads[0], saved[0], saved[1], maybe(saved[2]), saved[3], list,
                                   eps, which == 1, options.terms(), maybe(saved[4]));
    }
    return found;
  }
};

LossAndSums loss_with_autograd(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                               at::IntArrayRef options, double eps, TermsList terms,
                               const MaybeTensor& class_weight) {
  const auto run = [&] {
    static const auto forward = find_operator<LossForwardOp>("foldnorm::_overlap_loss_forward");
    const at::AutoDispatchBelowADInplaceOrView below;
    return forward.call(input, target, weight, options, eps, terms, class_weight);
  };
  if (!records_gradients(input, target)) return run();
  Tensor sums;
  Tensor loss =
      FusedLoss::apply(input, target, weight, class_weight, LossOptions::from_list(options, terms),
                       eps, FusedLoss::Run(run), &sums);
  return {std::move(loss), std::move(sums)};
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_overlap_loss_forward", loss_with_autograd);
}

}  // namespace foldnorm::binding
