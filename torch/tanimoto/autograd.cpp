// Connects Tanimoto's kernels to autograd.
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "tanimoto/composite.h"

namespace foldnorm::binding {
namespace {

Tensors tanimoto_below_autograd(const Tensor& x, const Tensor& y, at::IntArrayRef dims,
                                std::optional<double> eps, bool save, bool exact) {
  static const auto forward = find_operator<TanimotoForwardOp>("foldnorm::_tanimoto_forward");
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward.call(x, y, dims, eps, save, exact);
}

// Its result is the similarity, or without an eps the sums.
struct FusedTanimoto : torch::autograd::Function<FusedTanimoto> {
  static constexpr bool is_traceable = true;  // by compiled autograd

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& y,
                        at::IntArrayRef dims, std::optional<double> eps, bool exact, Tensor* sums) {
    Tensors results = tanimoto_below_autograd(x, y, dims, eps, true, exact);
    if (eps) *sums = std::move(results[1]);
    context->save_for_backward({x, y, *sums});
    context->saved_data["dims"] = dims;
    save_eps(*context, eps.value_or(0));
    return std::move(results[0]);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const Tensors saved = saved_tensors(*context, grads, {"x", "y", "sums"});
    const auto& [x, y, sums] = std::tie(saved[0], saved[1], saved[2]);
    const at::DimVector dims = context->saved_data["dims"].toDimVector();
    const double eps = saved_eps(*context);
    const bool for_x = context->needs_input_grad(0);
    const bool for_y = context->needs_input_grad(1);
    Tensors found(6);
    if (at::GradMode::is_enabled() || !kernels_serve(grads[0])) {
      const TanimotoSlopes slopes = sums.defined()
                                        ? TanimotoSlopes(grads[0], {x, y, dims}, dims, eps)
                                        : TanimotoSlopes(grads[0], dims);
      if (for_x) found[0] = slopes.of_x * x + slopes.of_other * y;
      if (for_y) found[1] = slopes.of_y * y + slopes.of_other * x;
      return found;
    }
    static const auto backward = find_operator<TanimotoBackwardOp>("foldnorm::_tanimoto_backward");
    const at::AutoDispatchBelowADInplaceOrView below;
    const Tensors results = backward.call(grads[0], x, y, maybe(sums), dims, eps, for_x, for_y);
    if (for_x) found[0] = results.front();
    if (for_y) found[1] = results.back();
    return found;
  }
};

Tensors tanimoto_with_autograd(const Tensor& x, const Tensor& y, at::IntArrayRef dims,
                               std::optional<double> eps, bool save, bool exact) {
  if (!records_gradients(x, y)) return tanimoto_below_autograd(x, y, dims, eps, save, exact);
  Tensor sums;
  const Tensor result = FusedTanimoto::apply(x, y, dims, eps, exact, &sums);
  return defined_among({result, save ? sums : Tensor()});
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_tanimoto_forward", tanimoto_with_autograd);
}

}  // namespace foldnorm::binding
