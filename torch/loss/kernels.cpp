// Allocates the losses' results and runs the core. On the meta device it only allocates.
#include <torch/library.h>

#include "loss/composite.h"

namespace foldnorm::binding {
namespace {

TargetType target_type_of(const Tensor& target) {
  switch (target.scalar_type()) {
    case at::kBool:
    case at::kByte:
      return TargetType::uint8;
    case at::kChar:
      return TargetType::int8;
    case at::kUInt16:
      return TargetType::uint16;
    case at::kShort:
      return TargetType::int16;
    case at::kUInt32:
      return TargetType::uint32;
    case at::kInt:
      return TargetType::int32;
    case at::kUInt64:  // only labels, of which the large ones are no class either way
    case at::kLong:
      return TargetType::int64;
    default:
      return static_cast<TargetType>(dtype_of(target));
  }
}

// A tensor by sample, class and position: itself in either dense layout, and else perhaps a copy.
// It makes no view, which would take a tenth of a small call's time.
struct LossVolume {
  Tensor tensor;
  Strides strides = {};

  LossVolume(const Tensor& given, bool is_labels, bool samples_are_positions) : tensor(given) {
    if (find_strides(is_labels, samples_are_positions)) return;
    tensor = given.contiguous();
    find_strides(is_labels, samples_are_positions);
  }

 private:
  bool find_strides(bool is_labels, bool samples_are_positions) {
    std::array<Level, 1> merged;
    if (!merge_dimensions(tensor, is_labels ? 1 : 2, tensor.dim(), merged)) return false;
    Level samples = {tensor.size(0), tensor.stride(0)};
    Level positions = merged[0].size > 1 ? merged[0] : Level{1, 1};
    if (samples_are_positions) std::swap(samples, positions);
    const Level classes =
        is_labels ? Level{1, positions.size} : Level{tensor.size(1), tensor.stride(1)};
    strides = {samples.stride, classes.stride, positions.stride};
    return positions.size == 1 || positions.stride == 1 ||
           (classes.size > 1 && classes.stride == 1);
  }
};

// The problem, and the tensors that it points into.
class LossOperands {
 public:
  LossOperands(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
               const MaybeTensor& class_weight, const LossOptions& options, double eps)
      : positions_(Matrix(input, input.dim() - 2).width),
        samples_are_positions_(options.batch && positions_ == 1),
        input_(as_volume(input)),
        target_(target, target.dim() < input.dim(), samples_are_positions_),
        weight_(present(weight) ? weight->contiguous() : Tensor()),
        class_weight_(present(class_weight) ? class_weight->contiguous() : Tensor()) {
    const bool never_ignored = target.scalar_type() == at::kUInt64 && options.ignore_index < 0;
    problem = {.samples = samples_are_positions_ ? 1 : input.size(0),
               .classes = static_cast<int>(input.size(1)),
               .positions = samples_are_positions_ ? input.size(0) : positions_,
               .input = {input_.tensor.const_data_ptr(), dtype_of(input), input_.strides},
               .target = {.data = target_.tensor.const_data_ptr(),
                          .type = target_type_of(target),
                          .strides = target_.strides,
                          .is_labels = target.dim() < input.dim(),
                          .ignores = options.ignore_index && !never_ignored,
                          .ignored = options.ignore_index.value_or(0)},
               .activation = options.activation,
               .overlap = options.overlap,
               .batch = options.batch,
               .include_background = options.include_background,
               .weight = weight_.defined() ? weight_.const_data_ptr<float>() : nullptr,
               .eps = static_cast<float>(eps),
               .reduction = options.reduction,
               .eps_gap = static_cast<float>(options.eps_gap),
               .cross_entropy = {
                   options.has_entropy, static_cast<float>(options.overlap_weight),
                   static_cast<float>(options.entropy_weight),
                   class_weight_.defined() ? class_weight_.const_data_ptr<float>() : nullptr}};
  }

  [[nodiscard]] LossVolume as_volume(const Tensor& tensor) const {
    return {tensor, false, samples_are_positions_};
  }

  OverlapLoss problem;

 private:
  std::int64_t positions_;
  bool samples_are_positions_;  // so that a batch of single positions is not a block for each
  LossVolume input_;
  LossVolume target_;
  Tensor weight_;
  Tensor class_weight_;
};

// The tensors of both passes, and the shapes of the forward pass's results.
struct CheckedLoss {
  Tensor input;
  Tensor target;
  MaybeTensor weight;
  MaybeTensor class_weight;
  c10::SymDimVector loss_shape;
  c10::SymDimVector sums_shape;

  CheckedLoss(const KernelOperands& checked, const Tensor& given_input, const Tensor& given_target,
              const MaybeTensor& given_weight, const MaybeTensor& given_class_weight,
              const LossOptions& options)
      : input(checked.floating("input", given_input)) {
    check_classes(input, options);
    TORCH_CHECK(input.sym_size(1) <= kMaxLossClasses, "foldnorm: input has ", input.sym_size(1),
                " classes, but a kernel takes at most ", kMaxLossClasses);
    target = given_target.dim() == input.dim()
                 ? checked.any("target", given_target, input.sym_sizes())
                 : checked.any("target", given_target, shape_of_labels(input));
    const c10::SymInt scored = input.sym_size(1) - (options.include_background ? 0 : 1);
    weight = checked.float32("weight", given_weight, {scored});
    class_weight = checked.float32("class_weight", given_class_weight, {input.sym_size(1)});
    if (options.reduction == Reduction::none) {
      if (!options.batch) loss_shape.push_back(input.sym_size(0));
      loss_shape.push_back(scored);
    }
    sums_shape = {options.batch ? 1 : input.sym_size(0), input.sym_size(1),
                  options.has_entropy ? 4 : 3};
    if (options.reduction == Reduction::unscored) loss_shape = sums_shape;
  }
};

std::tuple<Tensor, Tensor> loss_forward(const Tensor& input, const Tensor& target,
                                        const MaybeTensor& weight, at::IntArrayRef list, double eps,
                                        TermsList terms, const MaybeTensor& class_weight) {
  const LossOptions options = LossOptions::from_list(list, terms);
  const CheckedLoss given({"input", input}, input, target, weight, class_weight, options);
  const Tensor loss = allocate(given.loss_shape, input, at::kFloat);
  const Tensor sums = allocate(given.sums_shape, input, at::kFloat);
  if (input.is_meta()) return {loss, sums};
  if (input.numel() == 0)
    return {loss.copy_(composite_loss(input, target, weight, class_weight, options, eps)),
            sums.zero_()};
  const LossOperands operands(given.input, given.target, given.weight, given.class_weight, options,
                              eps);
  run_beside(input, OverlapLossForward{operands.problem, floats_of(loss), floats_of(sums)},
             Direction::forward);
  return {loss, sums};
}

// Channels-last if the tensor's classes are adjacent, and else contiguous.
Tensor gradient_for(const Tensor& tensor) {
  if (!is_surely(tensor.sym_stride(1), 1))
    return allocate(tensor.sym_sizes(), tensor, tensor.scalar_type());
  at::DimVector order = last_dimensions(tensor, tensor.dim());
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return prepared_for_writing(
      at::empty_permuted_symint(tensor.sym_sizes(), order, tensor.options()));
}

Tensor loss_backward(const Tensor& given_grad, const Tensor& input, const Tensor& target,
                     const MaybeTensor& weight, const Tensor& given_sums, at::IntArrayRef list,
                     double eps, bool by_target, TermsList terms, const MaybeTensor& class_weight) {
  const LossOptions options = LossOptions::from_list(list, terms);
  const KernelOperands checked("input", input);
  const CheckedLoss given(checked, input, target, weight, class_weight, options);
  const Tensor grad = checked.float32("grad", given_grad, given.loss_shape);
  const Tensor sums = checked.float32("sums", given_sums, given.sums_shape);
  if (by_target) {
    TORCH_CHECK(target.dim() == input.dim(), "foldnorm: target is labels, which have no gradient");
    check_kernel_dtype("a target with a gradient", target.scalar_type());
  }

  Tensor gradient = gradient_for(by_target ? target : input);
  if (input.is_meta() || input.numel() == 0) return gradient;
  const LossOperands operands(given.input, given.target, given.weight, given.class_weight, options,
                              eps);
  const LossVolume volume = operands.as_volume(gradient);
  TORCH_INTERNAL_ASSERT(volume.tensor.is_same(gradient));
  const Tensor saved = sums.contiguous();
  const Tensor incoming = grad.contiguous();
  run_beside(input,
             OverlapLossBackward{
                 .problem = operands.problem,
                 .sums = saved.const_data_ptr<float>(),
                 .grad_loss = incoming.const_data_ptr<float>(),
                 .gradient = {gradient.mutable_data_ptr(), dtype_of(gradient), volume.strides},
                 .by_target = by_target},
             Direction::backward);
  return gradient;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_overlap_loss_forward", loss_forward);
  library.impl("_overlap_loss_backward", loss_backward);
}

}  // namespace foldnorm::binding
