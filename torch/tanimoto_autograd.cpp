// Connects Tanimoto's kernels to autograd.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "tanimoto_composite.h"

namespace foldnorm::binding {
namespace {

Tensors tanimoto_below_autograd(const Tensor& x, const Tensor& y, std::int64_t dims, double eps,
                                bool save) {
  static const auto forward = find_operator<TanimotoForwardOp>("foldnorm::_tanimoto_forward");
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward.call(x, y, dims, eps, save);
}

struct FusedTanimoto : torch::autograd::Function<FusedTanimoto> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& y,
                        std::int64_t dims, double eps, Tensor* sums) {
    Tensors results = tanimoto_below_autograd(x, y, dims, eps, true);
    *sums = std::move(results[1]);
    context->save_for_backward({x, y, *sums});
    context->saved_data["dims"] = dims;
    context->saved_data["eps"] = eps;
    return std::move(results[0]);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const std::int64_t dims = context->saved_data["dims"].toInt();
    const double eps = context->saved_data["eps"].toDouble();
    if (at::GradMode::is_enabled() || !kernels_serve(grads[0])) {
      const auto [grad_x, grad_y] =
          composite_tanimoto_backward(grads[0], saved[0], saved[1], dims, eps);
      return {grad_x, grad_y, {}, {}, {}};
    }
    const bool for_x = context->needs_input_grad(0);
    const bool for_y = context->needs_input_grad(1);
    static const auto backward = find_operator<TanimotoBackwardOp>("foldnorm::_tanimoto_backward");
    const at::AutoDispatchBelowADInplaceOrView below;
    const Tensors results =
        backward.call(grads[0], saved[0], saved[1], saved[2], dims, eps, for_x, for_y);
    return {for_x ? results.front() : Tensor(), for_y ? results.back() : Tensor(), {}, {}, {}};
  }
};

Tensors tanimoto_with_autograd(const Tensor& x, const Tensor& y, std::int64_t dims, double eps,
                               bool save) {
  if (!records_gradients(x, y)) return tanimoto_below_autograd(x, y, dims, eps, save);
  Tensor sums;
  const Tensor similarity = FusedTanimoto::apply(x, y, dims, eps, &sums);
  return defined_among({similarity, save ? sums : Tensor()});
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_tanimoto_forward", tanimoto_with_autograd);
}

}  // namespace foldnorm::binding
