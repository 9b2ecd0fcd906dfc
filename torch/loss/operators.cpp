// The Tanimoto and Dice losses as users call them: checks, and the choice of kernels.
#include <ATen/Dispatch_v2.h>
#include <torch/library.h>

#include "loss/composite.h"

namespace foldnorm::binding {
namespace {

bool can_hold(at::ScalarType dtype, std::int64_t value) {
  return AT_DISPATCH_V2(dtype, "foldnorm: a target", AT_WRAP([&] {
                          return static_cast<double>(c10::convert<scalar_t>(value)) ==
                                 static_cast<double>(value);
                        }),
                        AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                        AT_EXPAND(AT_FLOAT8_TYPES), at::kBool, at::kHalf, at::kBFloat16);
}

Tensor checked_dense_target(const Tensor& input, const Tensor& target,
                            std::optional<std::int64_t> ignore_index) {
  if (ignore_index) {
    TORCH_CHECK_VALUE(
        *ignore_index < 0 || input.sym_size(1) == 1 || input.sym_size(1) <= *ignore_index,
        "foldnorm: ignore_index is the class ", *ignore_index,
        ", so target must be class labels, but it has the input's shape ", input.sym_sizes());
    TORCH_CHECK_VALUE(can_hold(target.scalar_type(), *ignore_index), "foldnorm: ignore_index is ",
                      *ignore_index, ", but target has the input's shape and the dtype ",
                      target.scalar_type(),
                      ", which cannot hold that value, so nothing would be ignored");
  }
  // The kernels read every other dtype as it is.
  const bool is_odd =
      target.is_floating_point() ? target.element_size() == 1 : target.scalar_type() == at::kUInt64;
  return is_odd ? target.to(at::kFloat) : target;
}

// With the input's shape, or labels without a dimension for the classes.
Tensor checked_target(const Tensor& input, const Tensor& target,
                      std::optional<std::int64_t> ignore_index) {
  const bool has_classes = target.dim() == input.dim();
  const bool is_dense = has_classes && target.sym_size(1) == input.sym_size(1);
  if (is_dense && same_shape(target.sym_sizes(), input.sym_sizes()))
    return checked_dense_target(input, target, ignore_index);
  const c10::SymDimVector of_labels = shape_of_labels(input);
  Tensor labels = has_classes && target.sym_size(1) == 1 ? target.squeeze(1) : target;
  TORCH_CHECK(same_shape(labels.sym_sizes(), of_labels), "foldnorm: target has shape ",
              target.sym_sizes(), ", but must have the input's, ", input.sym_sizes(),
              ", or be class labels of shape ", c10::SymIntArrayRef(of_labels),
              " with or without a 1 for the classes");
  TORCH_CHECK(
      input.sym_size(1) != 1, "foldnorm: input has one channel and target has shape ",
      target.sym_sizes(),
      ", which could be class labels or a binary mask. For a mask, pass target.unsqueeze(1). "
      "Class labels need a channel of input for each class, and so two or more");
  if (!labels.is_floating_point()) return labels;
  // The kernels read float32. A float64 that only rounds to a whole number must not pass for one.
  labels = labels.detach();
  Tensor narrow = converted(labels, at::kFloat);
  return labels.scalar_type() == at::kDouble ? at::where(narrow == labels, narrow, NAN) : narrow;
}

// One-hot encoding turns a void label into zeros for all classes. Other libraries then leave that
// position out under their ignore_index, and ours means the elements of that value.
Tensor reporting_one_hot_voids(const Tensor& loss, const Tensor& target,
                               std::int64_t ignore_index) {
  // PyTorch has no reductions of the wider unsigned dtypes.
  const Tensor values =
      c10::isBarebonesUnsignedType(target.scalar_type()) ? target.to(at::kLong) : target.detach();
  const Tensor has_ignored = (ignore_index < 0 ? values.amin() : values.amax()) == ignore_index;
  const Tensor has_voids = (values.amax(1) == 0).any();
  return reporting(
      has_voids.logical_and(has_ignored.logical_not()), loss,
      "foldnorm: target is 0 for all classes at some positions, and has no element equal to "
      "ignore_index. To leave such void positions out, pass class labels or fill them with "
      "ignore_index. To count them, pass no ignore_index");
}

// One for each class that has a loss.
MaybeTensor checked_weight(const char* name, const Tensor& input, const MaybeTensor& weight,
                           bool include_background) {
  if (!present(weight)) return std::nullopt;
  check_real(name, *weight);
  check_same_device(name, *weight, "input", input);
  const c10::SymInt classes = input.sym_size(1);
  const c10::SymInt scored = classes - (include_background ? 0 : 1);
  if (weight->dim() == 0) return weight->expand_symint({scored});
  TORCH_CHECK(
      weight->dim() == 1 && (weight->sym_size(0) == scored || weight->sym_size(0) == classes),
      "foldnorm: ", name, " has shape ", weight->sym_sizes(),
      ", but must have one value for each of the ", classes, " classes",
      include_background ? "" : ", with or without the background");
  return weight->sym_size(0) == scored ? *weight : weight->slice(0, 1);
}

Tensor loss_of(const Tensor& input, const Tensor& target, MaybeTensor weight,
               MaybeTensor class_weight, LossOptions options, double eps) {
  const bool is_wide = input.scalar_type() == at::kDouble || target.scalar_type() == at::kDouble;
  for (MaybeTensor* each : {&weight, &class_weight}) {
    if (*each) *each = converted(**each, is_wide ? at::kDouble : at::kFloat);
  }
  if (!kernels_serve(input, weight, class_weight) || is_wide || is_transformed(target) ||
      records_gradients(class_weight) || input.sym_size(1) > kMaxLossClasses ||
      is_surely(input.sym_numel(), 0)) {
    return composite_loss(input, target, weight, class_weight, options, eps);
  }
  const auto run = [&](const MaybeTensor& fused_weight, const LossOptions& fused) {
    static const auto forward = find_operator<LossForwardOp>("foldnorm::_overlap_loss_forward");
    return std::get<0>(forward.call(input, target, fused_weight, fused.as_list(), eps,
                                    fused.terms(), class_weight));
  };
  if (!records_gradients(weight) || options.reduction == Reduction::unscored)
    return run(weight, options);
  LossOptions unscored = options;
  unscored.reduction = Reduction::unscored;
  return composite_score(run(std::nullopt, unscored), weight, options, eps);
}

LossOptions options_of(std::string_view overlap, bool include_background, bool batch, double eps,
                       std::string_view reduction, MaybeNumber eps_below,
                       MaybeNumber overlap_weight, MaybeNumber entropy_weight) {
  const LossOptions options = {
      .overlap = choose<Overlap>("overlap", overlap,
                                 {{"tanimoto", Overlap::tanimoto},
                                  {"tanimoto_with_complement", Overlap::tanimoto_with_complement},
                                  {"dice", Overlap::dice},
                                  {"squared_dice", Overlap::squared_dice},
                                  {"plain_sums", Overlap::plain_sums}}),
      .reduction = reduction == "unscored" ? Reduction::unscored
                                           : choose<Reduction>("reduction", reduction,
                                                               {{"mean", Reduction::mean},
                                                                {"sum", Reduction::sum},
                                                                {"none", Reduction::none}}),
      .include_background = include_background,
      .batch = batch,
      .eps_gap = eps_below.value_or(eps) - eps,
      .has_entropy = entropy_weight.has_value(),
      .overlap_weight = overlap_weight.value_or(1),
      .entropy_weight = entropy_weight.value_or(1)};
  TORCH_CHECK_VALUE(options.overlap_weight >= 0 && options.entropy_weight >= 0,
                    "foldnorm: dice_weight is ", options.overlap_weight, " and ce_weight is ",
                    options.entropy_weight, ", but neither may be negative");
  TORCH_CHECK_VALUE(!options.has_entropy || options.is_dice(),
                    "foldnorm: only Dice takes a cross entropy");
  return options;
}

// The loss from sums that were left unscored, and perhaps added up over several processes.
Tensor score_overlap(const Tensor& sums, std::string_view overlap, bool include_background,
                     const MaybeTensor& weight, bool batch, double eps, std::string_view reduction,
                     MaybeNumber eps_below, MaybeNumber overlap_weight,
                     MaybeNumber entropy_weight) {
  const LossOptions options = options_of(overlap, include_background, batch, eps, reduction,
                                         eps_below, overlap_weight, entropy_weight);
  TORCH_CHECK(sums.dim() == 3 && sums.sym_size(2) == (options.has_entropy ? 4 : 3),
              "foldnorm: sums has shape ", sums.sym_sizes(), ", which these options do not give");
  MaybeTensor own = checked_weight("weight", sums, weight, include_background);
  if (own) own = converted(*own, sums.scalar_type());
  return composite_score(sums, own, options, eps);
}

Tensor overlap_loss(const Tensor& given_input, const Tensor& given_target, std::string_view overlap,
                    std::optional<std::string_view> activation,
                    std::optional<std::int64_t> ignore_index, bool include_background,
                    const MaybeTensor& weight, bool batch, double eps, std::string_view reduction,
                    MaybeNumber eps_below, MaybeNumber overlap_weight, MaybeNumber entropy_weight,
                    const MaybeTensor& class_weight) {
  LossOptions options = options_of(overlap, include_background, batch, eps, reduction, eps_below,
                                   overlap_weight, entropy_weight);
  options.ignore_index = ignore_index;
  options.activation = !activation ? Activation::none
                                   : choose<Activation>("activation", *activation,
                                                        {{"sigmoid", Activation::sigmoid},
                                                         {"softmax", Activation::softmax}});
  TORCH_CHECK_VALUE(activation || !options.has_entropy,
                    "foldnorm: activation is None, but a cross entropy takes logits, and needs "
                    "'softmax' or 'sigmoid'");
  check_real("input", given_input);
  check_real("target", given_target);
  check_same_device("target", given_target, "input", given_input);
  check_classes(given_input, options);
  const Tensor input = converted(given_input, common_dtype(given_input, given_input));
  const Tensor target = checked_target(input, given_target, ignore_index);
  Tensor loss = loss_of(input, target, checked_weight("weight", input, weight, include_background),
                        checked_weight("class_weight", input, class_weight, true), options, eps);
  const bool may_have_voids = ignore_index && options.activation == Activation::softmax &&
                              target.dim() == input.dim() && !is_surely(target.sym_numel(), 0);
  return may_have_voids ? reporting_one_hot_voids(loss, target, *ignore_index) : loss;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "overlap_loss(Tensor input, Tensor target, str overlap, str? activation, int? ignore_index, "
      "bool include_background, Tensor? weight, bool batch, float eps, str reduction, float? "
      "eps_below=None, float? overlap_weight=None, float? entropy_weight=None, Tensor? "
      "class_weight=None) -> Tensor");
  define_operator(library,
                  "score_overlap(Tensor sums, str overlap, bool include_background, Tensor? "
                  "weight, bool batch, float eps, str reduction, float? eps_below, float? "
                  "overlap_weight, float? entropy_weight) -> Tensor");
  define_operator(
      library,
      "_overlap_loss_forward(Tensor input, Tensor target, Tensor? weight, int[] options, "
      "float eps, float[]? terms=None, Tensor? class_weight=None) -> (Tensor, Tensor)");
  define_operator(
      library,
      "_overlap_loss_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight, "
      "Tensor sums, int[] options, float eps, bool by_target, float[]? terms=None, Tensor? "
      "class_weight=None) -> Tensor");
  implement_composite(library, "overlap_loss", overlap_loss);
  implement_composite(library, "score_overlap", score_overlap);
}

}  // namespace foldnorm::binding
