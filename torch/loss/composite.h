// The options of the Tanimoto and Dice losses, and the losses in ordinary ATen operators: for
// float64, other devices, more classes than a kernel holds, torch.func, and higher derivatives.
#pragma once

#include "foldnorm/overlap_loss.h"
#include "loss/operators.h"

namespace foldnorm::binding {

// Between our own operators they travel as a list.
struct LossOptions {
  Overlap overlap;
  Activation activation;
  Reduction reduction;
  bool include_background;
  bool batch;
  std::optional<std::int64_t> ignore_index;

  static LossOptions from_list(at::IntArrayRef list) {
    TORCH_CHECK(list.size() == 5 || list.size() == 6, "foldnorm: options is ", list,
                ", but must have 5 or 6 values");
    return {checked_option("overlap", list[0], Overlap::squared_dice),
            checked_option("activation", list[1], Activation::softmax),
            checked_option("reduction", list[2], Reduction::sum),
            list[3] != 0,
            list[4] != 0,
            list.size() > 5 ? std::optional(list[5]) : std::nullopt};
  }

  [[nodiscard]] at::DimVector as_list() const {
    at::DimVector list = {static_cast<std::int64_t>(overlap), static_cast<std::int64_t>(activation),
                          static_cast<std::int64_t>(reduction), include_background ? 1 : 0,
                          batch ? 1 : 0};
    if (ignore_index) list.push_back(*ignore_index);
    return list;
  }
};

// An error on the CPU. Where that would need a synchronization, `values` and their gradients are
// NaN.
inline Tensor reporting(const Tensor& faults, const Tensor& values, const char* message) {
  if (faults.is_cpu() && !is_inside_transform() && !is_transformed(faults))
    at::_assert_async(faults.any().logical_not(), message);
  return values * at::where(faults, NAN, 1).to(values.scalar_type());
}

inline void check_classes(const Tensor& input, const LossOptions& options) {
  const bool is_softmax = options.activation == Activation::softmax;
  TORCH_CHECK(
      input.dim() >= 2 && input.sym_size(1) > (options.include_background && !is_softmax ? 0 : 1),
      "foldnorm: input has shape ", input.sym_sizes(), ", but must be (N, C, ...) with ",
      is_softmax ? "two classes or more, as a softmax over one class is always 1. A single logit "
                   "needs activation='sigmoid'"
      : options.include_background ? "a class or more"
                                   : "two classes or more, as the background is left out");
}

// The input's without its classes.
inline c10::SymDimVector shape_of_labels(const Tensor& input) {
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.erase(shape.begin() + 1);
  return shape;
}

inline Tensor weighted_and_reduced(Tensor losses, const MaybeTensor& weight, Reduction reduction) {
  if (present(weight))
    losses = losses * reporting(*weight < 0, *weight, "foldnorm: weight must not be negative");
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::mean ? losses.mean() : losses.sum();
}

// A target with the input's rank and dtype.
struct ExpandedTarget {
  Tensor t;
  Tensor counts;  // undefined if all does
  Tensor strays;  // likewise: by position, the labels that are neither a class nor ignored

  ExpandedTarget(const Tensor& input, const Tensor& target, std::optional<std::int64_t> ignored) {
    if (target.dim() == input.dim()) {
      t = converted(target, input.scalar_type());
      if (ignored) counts = t != *ignored;
      return;
    }
    const Tensor labels = target.to(at::kLong).unsqueeze(1);
    Tensor classes = at::arange(input.sym_size(1), labels.options());
    while (classes.dim() + 1 < input.dim()) classes = classes.unsqueeze(1);
    const Tensor is_class = labels == classes;
    t = is_class.to(input.scalar_type());
    strays = is_class.any(1, true).logical_not();
    if (!ignored) return;
    counts = labels != *ignored;
    strays = strays.logical_and(counts);
  }
};

inline Tensor composite_loss(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                             const LossOptions& options, double eps) {
  const bool is_wide = input.scalar_type() == at::kDouble || target.scalar_type() == at::kDouble;
  Tensor p = converted(input, is_wide ? at::kDouble : at::kFloat);
  const auto [t, counts, strays] = ExpandedTarget(p, target, options.ignore_index);
  const bool is_softmax = options.activation == Activation::softmax;
  // Before the activation too, so that a NaN which is left out has no gradient.
  if (counts.defined()) p = at::where(is_softmax ? counts.any(1, true) : counts, p, 0);
  if (is_softmax) p = p.softmax(1);
  if (options.activation == Activation::sigmoid) p = p.sigmoid();

  // A background that is left out goes here, or a 0 / 0 of its own would reach the gradient.
  const auto over_positions = [&](const Tensor& terms) {
    const Tensor by_sample =
        terms.unsqueeze(-1).flatten(2).sum(2).expand_symint(p.sym_sizes().slice(0, 2));
    const Tensor scored = options.include_background ? by_sample : by_sample.slice(1, 1);
    return options.batch ? scored.sum(0) : scored;
  };
  const auto sum = [&, &counts = counts](const Tensor& terms) {
    return over_positions(counts.defined() ? at::where(counts, terms, 0) : terms);
  };
  const auto has_no_probability = [&](const Tensor& values) {
    return sum((values.detach() - 0.5).abs() > kMostFromHalf) > 0;
  };
  const bool is_dice = options.overlap == Overlap::dice || options.overlap == Overlap::squared_dice;
  Tensor mismatch = sum(options.overlap == Overlap::dice ? p + t - 2 * p * t : (p - t).square());
  if (strays.defined()) {
    mismatch = reporting(over_positions(strays) > 0, mismatch,
                         "foldnorm: target has a label that is neither a class nor ignore_index");
  } else {
    mismatch = reporting(has_no_probability(t), mismatch,
                         "foldnorm: target has a value far outside 0 to 1. Divide a mask by its "
                         "largest value, or pass that as ignore_index");
  }
  if (options.activation == Activation::none) {
    mismatch = reporting(has_no_probability(p), mismatch,
                         "foldnorm: input has a value far outside 0 to 1. Logits need an "
                         "activation, 'sigmoid' or 'softmax'");
  }
  // Whichever form has the smaller numerator, since the other's derivative cancels.
  const auto loss_beside = [&](const Tensor& agreement) {
    const Tensor total = agreement + mismatch;
    return at::where(mismatch < agreement, mismatch / total, 1 - agreement / total);
  };
  Tensor losses = loss_beside(sum(p * t) * (is_dice ? 2 : 1) + eps);
  if (options.overlap == Overlap::tanimoto_with_complement)
    losses = (losses + loss_beside(sum((1 - p) * (1 - t)) + eps)) / 2;
  return weighted_and_reduced(losses, weight, options.reduction);
}

}  // namespace foldnorm::binding
