// Connects the kernels of row norms with sides to autograd.
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "row_norm/conditioned/composite.h"

namespace foldnorm::binding {
namespace {

// The input, residual, weight, bias, scale, shift and gate, which may have gradients.
constexpr std::size_t kDifferentiable = 7;
constexpr std::size_t kPlaceOfGate = 6;
using ConditionedGradients = std::array<Tensor, kDifferentiable>;
using WantedOfRows = std::array<bool, kDifferentiable>;

// As the forward pass's operands, but with what was normalized for the input, and for the residual
// the input if a gate's gradient needs it.
struct SavedRows {
  Tensors tensors;  // and then the statistics
  ConditionedOptions options;
  double eps;
  at::ScalarType input_dtype;
  bool has_residual;

  [[nodiscard]] MaybeTensor operator[](std::size_t i) const { return maybe(tensors[i]); }
};

// Differentiates the composite form, so that the gradients have derivatives in turn.
ConditionedGradients composite_conditioned_gradients(const Tensor& grad,
                                                     const MaybeTensor& grad_sum, SavedRows saved,
                                                     WantedOfRows wanted) {
  const bool keeps_graph = at::GradMode::is_enabled();
  std::vector<std::size_t> places = {0};
  for (std::size_t i = 2; i < (saved.has_residual ? kPlaceOfGate : kDifferentiable); ++i) {
    if (wanted[i]) places.push_back(i);
  }
  ConditionedGradients found;
  {
    const at::AutoGradMode recording(true);
    // Views, since one tensor may be two operands, or depend on another.
    Tensors leaves;
    for (const std::size_t i : places) {
      Tensor& each = saved.tensors[i];
      leaves.push_back(each = each.requires_grad() ? each.alias() : each.detach().requires_grad_());
    }
    const ConditionedOperands operands = {{},       {},       saved[2], saved[3], saved[4],
                                          saved[5], saved[6], saved[7], saved[8]};
    const Tensor output = composite_conditioned(leaves[0], operands, saved.options, saved.eps);
    Tensors gradients = torch::autograd::grad({output}, leaves, {grad}, keeps_graph, keeps_graph);
    for (std::size_t i = 0; i < places.size(); ++i) found[places[i]] = std::move(gradients[i]);
  }
  if (!saved.has_residual) return found;
  found[1] = grad_sum ? found[0] + *grad_sum : found[0];
  found[0] = composite_scale(found[1], saved[kPlaceOfGate], 0);
  if (wanted[kPlaceOfGate]) found[kPlaceOfGate] = found[1] * saved.tensors[1];  // autograd sums it
  return found;
}

ConditionedGradients conditioned_gradients_by_kernels(const Tensor& grad,
                                                      const MaybeTensor& grad_sum,
                                                      const SavedRows& saved, WantedOfRows wanted) {
  static const auto backward =
      find_operator<ConditionedBackwardOp>("foldnorm::_conditioned_norm_backward");
  const at::ScalarType sum_dtype = saved.tensors[0].scalar_type();
  // Without a gate, the input and the residual have one gradient.
  const bool shares =
      wanted[0] && wanted[1] && !saved[kPlaceOfGate] && saved.input_dtype == sum_dtype;
  if (shares) wanted[1] = false;
  std::int64_t bits = 0;
  for (std::size_t i = 2; i < kDifferentiable; ++i) bits |= (wanted[i] ? 1 : 0) << (i - 2);
  const at::AutoDispatchBelowADInplaceOrView below;
  Tensors results = backward.call(
      grad, grad_sum, saved.tensors[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6],
      saved[7], saved[8], saved.tensors[9], saved.options.as_list(), saved.options.weight_offset,
      wanted[0] ? MaybeDType(saved.input_dtype) : std::nullopt,
      wanted[1] ? MaybeDType(sum_dtype) : std::nullopt, bits);
  ConditionedGradients found;
  auto next = results.begin();
  for (std::size_t i = 0; i < kDifferentiable; ++i) {
    if (wanted[i]) found[i] = std::move(*next++);
  }
  if (shares) found[1] = found[0];
  return found;
}

struct FusedConditionedNorm : torch::autograd::Function<FusedConditionedNorm> {
  static constexpr bool is_traceable = true;  // by compiled autograd
  using Saved = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                           double, double, at::ScalarType, bool>;
  using Run = c10::function_ref<Tensors()>;

  static Tensors forward(torch::autograd::AutogradContext* context, const Tensor& input,
                         const MaybeTensor& residual, const MaybeTensor& weight,
                         const MaybeTensor& bias, const MaybeTensor& scale,
                         const MaybeTensor& shift, const MaybeTensor& gate,
                         const ConditionedOperands& all, const ConditionedOptions& options,
                         double eps, Run run, Tensor* statistics) {
    Tensors results = run();
    *statistics = std::move(results.back());
    results.pop_back();
    const auto kept = [](const MaybeTensor& each) { return each.value_or(Tensor()); };
    context->save_for_backward({present(residual) ? results[1] : input,
                                present(residual) && requires_grad(gate) ? input : Tensor(),
                                kept(weight), kept(bias), kept(scale), kept(shift), kept(gate),
                                kept(all.cos), kept(all.sin), *statistics});
    const auto list = options.as_list();
    context->saved_data["settings"] =
        Saved(list[0], list[1], list[2], list[3], list[4], eps, options.weight_offset,
              input.scalar_type(), present(residual));
    context->set_materialize_grads(false);
    return results;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    SavedRows saved = {saved_tensors(*context, grads,
                                     {"input", "input", "weight", "bias", "scale", "shift", "gate",
                                      "cos", "sin", "statistics"})};
    std::array<std::int64_t, 5> list = {};
    double weight_offset = 0;
    std::tie(list[0], list[1], list[2], list[3], list[4], saved.eps, weight_offset,
             saved.input_dtype, saved.has_residual) = context->saved_data["settings"].to<Saved>();
    saved.options = ConditionedOptions::from_list(list, weight_offset);
    WantedOfRows wanted = {};
    std::size_t edge = 0;  // absent operands have none
    for (std::size_t i = 0; i < kDifferentiable; ++i) {
      wanted[i] = (i == 1 ? saved.has_residual : saved.tensors[i].defined()) &&
                  context->needs_input_grad(edge++);
    }

    Tensors all(kDifferentiable + 5);  // one for each argument
    const MaybeTensor grad_sum = grads.size() > 1 ? maybe(grads[1]) : std::nullopt;
    if (!grads[0].defined() && !grad_sum) return all;
    const Tensor& normalized = saved.tensors[0];
    const Tensor grad =
        grads[0].defined()
            ? grads[0]
            : normalized.new_zeros_symint({normalized.sym_size(-1)}).expand_as(normalized);
    ConditionedGradients found =
        at::GradMode::is_enabled() || !kernels_serve(grad, grad_sum)
            ? composite_conditioned_gradients(grad, grad_sum, saved, wanted)
            : conditioned_gradients_by_kernels(grad, grad_sum, saved, wanted);
    for (std::size_t i = 0; i < kDifferentiable; ++i) {
      if (wanted[i]) all[i] = std::move(found[i]);
    }
    return all;
  }
};

Tensors conditioned_forward_with_autograd(const Tensor& input, const MaybeTensor& residual,
                                          const MaybeTensor& weight, const MaybeTensor& bias,
                                          const MaybeTensor& scale, const MaybeTensor& shift,
                                          const MaybeTensor& gate, const MaybeTensor& cos,
                                          const MaybeTensor& sin, at::IntArrayRef options,
                                          double eps, double weight_offset,
                                          at::ScalarType out_dtype, bool save) {
  static const auto forward =
      find_operator<ConditionedForwardOp>("foldnorm::_conditioned_norm_forward");
  if (records_gradients(cos, sin)) {  // as a program may that was exported without
    TORCH_CHECK(!save, "foldnorm: the kernels give cos and sin no gradient; call rotary_rms_norm");
    return composite_conditioned_norm({input, residual, weight, bias, scale, shift, gate, cos, sin},
                                      ConditionedOptions::from_list(options, weight_offset), eps,
                                      out_dtype);
  }
  const bool records = records_gradients(input, residual, weight, bias, scale, shift, gate);
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return forward.call(input, residual, weight, bias, scale, shift, gate, cos, sin, options, eps,
                        weight_offset, out_dtype, save || records);
  };
  if (!records) return run();
  Tensor statistics;
  Tensors results =
      FusedConditionedNorm::apply(input, residual, weight, bias, scale, shift, gate,
                                  ConditionedOperands{.cos = cos, .sin = sin},
                                  ConditionedOptions::from_list(options, weight_offset), eps,
                                  FusedConditionedNorm::Run(run), &statistics);
  if (save) results.push_back(std::move(statistics));
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_conditioned_norm_forward", conditioned_forward_with_autograd);
}

}  // namespace foldnorm::binding
