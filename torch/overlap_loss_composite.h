// The options of the Tanimoto and Dice losses, and the losses in ordinary ATen operators: for
// float64, other devices, more classes than a kernel holds, torch.func, and higher derivatives.
#pragma once

#include "foldnorm/overlap_loss.h"
#include "operators.h"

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
    return {static_cast<Overlap>(list.at(0)),
            static_cast<Activation>(list.at(1)),
            static_cast<Reduction>(list.at(2)),
            list.at(3) != 0,
            list.at(4) != 0,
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

inline Tensor weighted_and_reduced(Tensor losses, const MaybeTensor& weight, Reduction reduction) {
  if (present(weight)) losses = losses * *weight;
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

  const auto over_positions = [&](const Tensor& terms) {
    const Tensor by_sample = terms.unsqueeze(-1).flatten(2).sum(2);
    return options.batch ? by_sample.sum(0) : by_sample;
  };
  const auto sum = [&, &counts = counts](const Tensor& terms) {
    return over_positions(counts.defined() ? at::where(counts, terms, 0) : terms);
  };
  const bool is_dice = options.overlap == Overlap::dice || options.overlap == Overlap::squared_dice;
  Tensor mismatch = sum(options.overlap == Overlap::dice ? p + t - 2 * p * t : (p - t).square());
  if (strays.defined()) {
    if (strays.is_cpu() && !is_inside_transform() && !is_transformed(target)) {
      at::_assert_async(strays.any().logical_not(),
                        "foldnorm: target has a label that is neither a class nor ignore_index");
    }
    mismatch = mismatch * at::where(over_positions(strays) > 0, NAN, 1).to(p.scalar_type());
  }
  // Whichever form has the smaller numerator, since the other's derivative cancels.
  const auto loss_beside = [&](const Tensor& agreement) {
    const Tensor total = agreement + mismatch;
    return at::where(mismatch < agreement, mismatch / total, 1 - agreement / total);
  };
  Tensor losses = loss_beside(sum(p * t) * (is_dice ? 2 : 1) + eps);
  if (options.overlap == Overlap::tanimoto_with_complement)
    losses = (losses + loss_beside(sum((1 - p) * (1 - t)) + eps)) / 2;
  if (!options.include_background) losses = losses.slice(-1, 1);
  return weighted_and_reduced(losses, weight, options.reduction);
}

}  // namespace foldnorm::binding
