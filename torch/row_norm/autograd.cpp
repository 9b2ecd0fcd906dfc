// Connects the row norms' kernels to autograd.
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "row_norm/composite.h"

namespace foldnorm::binding {
namespace {

Tensors row_norm_below_autograd(const Tensor& input, const MaybeTensor& residual,
                                const MaybeTensor& weight, const MaybeTensor& bias,
                                const RowNormSettings& settings, at::ScalarType out_dtype,
                                bool save) {
  static const auto forward = find_operator<RowNormForwardOp>("foldnorm::_row_norm_forward");
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward.call(input, residual, weight, bias, settings.dims, settings.centered, settings.eps,
                      settings.weight_offset, out_dtype, save, settings.of_channels,
                      settings.epilogue.as_list());
}

MaybeDType dtype_if_present(const MaybeTensor& tensor) {
  return present(tensor) ? MaybeDType(tensor->scalar_type()) : std::nullopt;
}

struct FusedRowNorm : torch::autograd::Function<FusedRowNorm> {
  static constexpr bool is_traceable = true;        // by compiled autograd
  using OperandDTypes = std::array<MaybeDType, 4>;  // of the input, residual, weight and bias
  using Saved = std::tuple<std::int64_t, bool, double, double, bool, MaybeDType, MaybeDType,
                           MaybeDType, MaybeDType>;

  static Tensors forward(torch::autograd::AutogradContext* context, const Tensor& input,
                         const MaybeTensor& residual, const MaybeTensor& weight,
                         const MaybeTensor& bias, const RowNormSettings& settings,
                         at::ScalarType out_dtype, Tensor* statistics) {
    Tensors results =
        row_norm_below_autograd(input, residual, weight, bias, settings, out_dtype, true);
    *statistics = std::move(results.back());
    results.pop_back();
    Tensors saved = {present(residual) ? results[1] : input, weight.value_or(Tensor()),
                     *statistics};
    // Without an epilogue, the bias may change before the backward pass.
    if (const auto list = settings.epilogue.as_list()) {
      saved.push_back(bias.value_or(Tensor()));
      context->saved_data["epilogue"] = at::ArrayRef<double>(*list);
    }
    context->save_for_backward(std::move(saved));
    context->saved_data["settings"] =
        Saved(settings.dims, settings.centered, settings.eps, settings.weight_offset,
              settings.of_channels, input.scalar_type(), dtype_if_present(residual),
              dtype_if_present(weight), dtype_if_present(bias));
    context->set_materialize_grads(false);
    if (settings.passes_input) results.push_back(input);
    return results;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    RowNormSettings settings = {};
    OperandDTypes wanted;
    std::tie(settings.dims, settings.centered, settings.eps, settings.weight_offset,
             settings.of_channels, wanted[0], wanted[1], wanted[2], wanted[3]) =
        context->saved_data["settings"].to<Saved>();
    std::size_t edge = 0;  // absent operands have none
    for (MaybeDType& dtype : wanted) {
      if (dtype && !context->needs_input_grad(edge++)) dtype.reset();
    }

    const Tensors saved = saved_tensors(*context, grads, {"input", "weight", "statistics", "bias"});
    MaybeTensor bias;
    if (saved.size() > 3) {
      bias = maybe(saved[3]);
      settings.epilogue = Epilogue::from_list(context->saved_data["epilogue"].toDoubleVector());
    }
    const MaybeTensor grad_sum = grads.size() > 1 ? maybe(grads[1]) : std::nullopt;
    RowNormGradients found;
    if (!grads[0].defined()) {
      found.input = found.residual = grad_sum.value_or(Tensor());
    } else if (at::GradMode::is_enabled() || !kernels_serve(grads[0], grad_sum)) {
      found = composite_row_norm_backward(grads[0], grad_sum.value_or(Tensor()), saved[0],
                                          maybe(saved[1]), bias, settings);
    } else {
      found = from_kernels(grads[0], grad_sum, saved, bias, settings, wanted);
    }
    const auto if_wanted = [&](int operand, const Tensor& gradient) {
      return wanted[operand] ? gradient : Tensor();
    };
    return {if_wanted(0, found.input),
            if_wanted(1, found.residual),
            if_wanted(2, found.weight),
            if_wanted(3, found.bias),
            {},
            {},
            {}};
  }

  static RowNormGradients from_kernels(const Tensor& grad_output, const MaybeTensor& grad_sum,
                                       const Tensors& saved, const MaybeTensor& bias,
                                       const RowNormSettings& settings, OperandDTypes wanted) {
    // The input and the residual have one gradient, which is written twice only for two dtypes.
    const bool shared = !wanted[0] || wanted[0] == wanted[1];
    if (shared) wanted[0] = std::exchange(wanted[1], std::nullopt);
    static const auto backward = find_operator<RowNormBackwardOp>("foldnorm::_row_norm_backward");
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensors results =
        backward.call(grad_output, grad_sum, saved[0], maybe(saved[1]), saved[2], settings.dims,
                      settings.centered, settings.weight_offset, wanted[0], wanted[1], wanted[2],
                      wanted[3], settings.of_channels, settings.epilogue.as_list(), bias);
    auto next = results.begin();
    const auto take = [&](int operand) { return wanted[operand] ? std::move(*next++) : Tensor(); };
    RowNormGradients found = {take(0), take(1), take(2), take(3)};
    if (shared) found.residual = found.input;
    return found;
  }
};

Tensors row_norm_with_autograd(const Tensor& input, const MaybeTensor& residual,
                               const MaybeTensor& weight, const MaybeTensor& bias,
                               std::int64_t dims, bool centered, double eps, double weight_offset,
                               at::ScalarType out_dtype, bool save, bool of_channels,
                               EpilogueList epilogue) {
  const RowNormSettings settings = {dims,          centered,    eps,
                                    weight_offset, of_channels, Epilogue::from_list(epilogue)};
  if (!records_gradients(input, residual, weight, bias)) {
    return row_norm_below_autograd(input, residual, weight, bias, settings, out_dtype, save);
  }
  Tensor statistics;
  Tensors results =
      FusedRowNorm::apply(input, residual, weight, bias, settings, out_dtype, &statistics);
  if (save) results.push_back(std::move(statistics));
  return results;
}

}  // namespace

Tensors recorded_row_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                          const RowNormSettings& settings, at::ScalarType out_dtype) {
  Tensor statistics;
  return FusedRowNorm::apply(input, MaybeTensor(), weight, bias, settings, out_dtype, &statistics);
}

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_row_norm_forward", row_norm_with_autograd);
}

}  // namespace foldnorm::binding
