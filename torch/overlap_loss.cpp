// The Tanimoto and Dice losses as users call them: checks, and the choice of kernels.
#include <torch/library.h>

#include "overlap_loss_composite.h"

namespace foldnorm::binding {
namespace {

// With the input's shape, or labels without a dimension for the classes.
Tensor checked_target(const Tensor& input, const Tensor& target,
                      std::optional<std::int64_t> ignore_index) {
  if (target.sym_sizes() == input.sym_sizes()) {
    TORCH_CHECK_VALUE(!ignore_index || *ignore_index < 0 || input.sym_size(1) == 1 ||
                          input.sym_size(1) <= *ignore_index,
                      "foldnorm: ignore_index is the class ", ignore_index.value_or(0),
                      ", so target must be class labels, but it has the input's shape ",
                      input.sym_sizes());
    // The kernels read every other dtype as it is.
    const bool is_odd = target.is_floating_point() ? target.element_size() == 1
                                                   : target.scalar_type() == at::kUInt64;
    return is_odd ? target.to(at::kFloat) : target;
  }
  c10::SymDimVector of_labels(input.sym_sizes().begin(), input.sym_sizes().end());
  of_labels.erase(of_labels.begin() + 1);
  Tensor labels =
      target.dim() == input.dim() && target.sym_size(1) == 1 ? target.squeeze(1) : target;
  TORCH_CHECK(labels.sym_sizes() == c10::SymIntArrayRef(of_labels), "foldnorm: target has shape ",
              target.sym_sizes(), ", but must have the input's, ", input.sym_sizes(),
              ", or be class labels of shape ", c10::SymIntArrayRef(of_labels),
              " with or without a 1 for the classes");
  TORCH_CHECK(!labels.is_floating_point(),
              "foldnorm: target has the shape of class labels and dtype ", labels.scalar_type(),
              ", but labels must be integers; pass target.long()");
  return labels;
}

// One for each class that has a loss.
MaybeTensor checked_weight(const Tensor& input, const MaybeTensor& weight,
                           bool include_background) {
  if (!present(weight)) return std::nullopt;
  check_real("weight", *weight);
  check_same_device("weight", *weight, "input", input);
  const c10::SymInt classes = input.sym_size(1);
  const c10::SymInt scored = classes - (include_background ? 0 : 1);
  if (weight->dim() == 0) return weight->expand_symint({scored});
  TORCH_CHECK(
      weight->dim() == 1 && (weight->sym_size(0) == scored || weight->sym_size(0) == classes),
      "foldnorm: weight has shape ", weight->sym_sizes(),
      ", but must have one value for each of the ", classes, " classes",
      include_background ? "" : ", with or without the background");
  return weight->sym_size(0) == scored ? *weight : weight->slice(0, 1);
}

Tensor overlap_loss(const Tensor& given_input, const Tensor& given_target, std::string_view overlap,
                    std::optional<std::string_view> activation,
                    std::optional<std::int64_t> ignore_index, bool include_background,
                    const MaybeTensor& given_weight, bool batch, double eps,
                    std::string_view reduction) {
  LossOptions options = {
      choose<Overlap>("overlap", overlap,
                      {{"tanimoto", Overlap::tanimoto},
                       {"tanimoto_with_complement", Overlap::tanimoto_with_complement},
                       {"dice", Overlap::dice},
                       {"squared_dice", Overlap::squared_dice}}),
      !activation ? Activation::none
                  : choose<Activation>(
                        "activation", *activation,
                        {{"sigmoid", Activation::sigmoid}, {"softmax", Activation::softmax}}),
      choose<Reduction>(
          "reduction", reduction,
          {{"mean", Reduction::mean}, {"sum", Reduction::sum}, {"none", Reduction::none}}),
      include_background,
      batch,
      ignore_index};
  check_real("input", given_input);
  check_real("target", given_target);
  check_same_device("target", given_target, "input", given_input);
  TORCH_CHECK(given_input.dim() >= 2 && given_input.sym_size(1) > (include_background ? 0 : 1),
              "foldnorm: input has shape ", given_input.sym_sizes(),
              ", but must be (N, C, ...) with ",
              include_background ? "a class or more"
                                 : "two classes or more, as the background is left out");
  const Tensor input = converted(given_input, common_dtype(given_input, given_input));
  const Tensor target = checked_target(input, given_target, ignore_index);
  MaybeTensor weight = checked_weight(input, given_weight, include_background);

  const bool is_wide = input.scalar_type() == at::kDouble || target.scalar_type() == at::kDouble;
  if (weight) weight = converted(*weight, is_wide ? at::kDouble : at::kFloat);
  if (!kernels_serve(input, weight) || is_wide || is_transformed(target) ||
      input.sym_size(1) > kMaxLossClasses || input.sym_numel() == 0) {
    return composite_loss(input, target, weight, options, eps);
  }
  static const auto forward = find_operator<LossForwardOp>("foldnorm::_overlap_loss_forward");
  if (!records_gradients(weight))
    return std::get<0>(forward.call(input, target, weight, options.as_list(), eps));
  const Reduction wanted = std::exchange(options.reduction, Reduction::none);
  return weighted_and_reduced(
      std::get<0>(forward.call(input, target, std::nullopt, options.as_list(), eps)), weight,
      wanted);
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeImplicitAutograd, library) {
  library.impl("overlap_loss", overlap_loss);
}
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchBatchedDecomposition, library) {
  library.impl("overlap_loss", overlap_loss);
}

}  // namespace foldnorm::binding
