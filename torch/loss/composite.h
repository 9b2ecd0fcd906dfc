// The options of the Tanimoto and Dice losses, and the losses in ordinary ATen operators: for
// float64, other devices, more classes than a kernel holds, torch.func, and higher derivatives.
#pragma once

#include "foldnorm/overlap_loss.h"
#include "loss/operators.h"

namespace foldnorm::binding {

// Between our own operators they travel as a list of integers, and one of terms.
struct LossOptions {
  Overlap overlap;
  Activation activation;
  Reduction reduction;
  bool include_background;
  bool batch;
  std::optional<std::int64_t> ignore_index;
  double eps_gap = 0;
  bool has_entropy = false;
  double overlap_weight = 1;
  double entropy_weight = 1;

  static LossOptions from_list(at::IntArrayRef list, TermsList given) {
    const at::ArrayRef<double> terms = given.value_or(at::ArrayRef<double>());
    TORCH_CHECK(terms.size() <= 1 || terms.size() == 3, "foldnorm: terms is ", terms,
                ", but must have 1 or 3 values");
    const auto term = [&](std::size_t i, double usual) {
      return i < terms.size() ? terms[i] : usual;
    };
    TORCH_CHECK(list.size() == 5 || list.size() == 6, "foldnorm: options is ", list,
                ", but must have 5 or 6 values");
    return {checked_option("overlap", list[0], Overlap::plain_sums),
            checked_option("activation", list[1], Activation::softmax),
            checked_option("reduction", list[2], Reduction::unscored),
            list[3] != 0,
            list[4] != 0,
            list.size() > 5 ? std::optional(list[5]) : std::nullopt,
            term(0, 0),
            terms.size() == 3,
            term(1, 1),
            term(2, 1)};
  }

  [[nodiscard]] at::DimVector as_list() const {
    at::DimVector list = {static_cast<std::int64_t>(overlap), static_cast<std::int64_t>(activation),
                          static_cast<std::int64_t>(reduction), include_background ? 1 : 0,
                          batch ? 1 : 0};
    if (ignore_index) list.push_back(*ignore_index);
    return list;
  }

  [[nodiscard]] std::optional<c10::SmallVector<double, 3>> terms() const {
    if (has_entropy) return {{eps_gap, overlap_weight, entropy_weight}};
    if (eps_gap != 0) return c10::SmallVector<double, 3>{eps_gap};
    return std::nullopt;
  }

  [[nodiscard]] bool is_dice() const {
    return overlap == Overlap::dice || overlap == Overlap::squared_dice;
  }
};

// An error on the CPU. Where that would need a synchronization, `values` and their gradients are
// NaN.
inline Tensor reporting(const Tensor& faults, const Tensor& values, const char* message) {
  if (faults.is_cpu() && !is_inside_transform() && !is_transformed(faults))
    at::_assert_async(faults.any().logical_not(), message);
  return values * at::ones_like(faults, values.scalar_type()).masked_fill(faults, NAN);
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
    const Tensor labels = (target.is_floating_point() ? target : target.to(at::kLong)).unsqueeze(1);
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

// For each element, its cross entropy and its share of the divisor.
inline std::array<Tensor, 2> composite_entropy(const Tensor& logits, const Tensor& t,
                                               const MaybeTensor& class_weight, bool is_softmax,
                                               bool is_labels) {
  Tensor weighted = t;
  if (present(class_weight)) {
    Tensor weights = reporting(*class_weight < 0, class_weight->to(t.scalar_type()),
                               "foldnorm: class_weight must not be negative");
    while (weights.dim() + 1 < t.dim()) weights = weights.unsqueeze(1);
    weighted = t * weights;
  }
  if (!is_softmax)
    return {-weighted * at::log_sigmoid(logits) - (1 - t) * at::log_sigmoid(-logits),
            at::ones_like(t)};
  const Tensor surprise = -logits.log_softmax(1);
  const Tensor is_masked = surprise.isinf().logical_and(weighted == 0);
  return {weighted * at::where(is_masked, 0, surprise),
          is_labels ? weighted : at::ones_like(t) / at::Scalar(t.sym_size(1))};
}

// As the kernels give them: by group, class and sum.
inline Tensor composite_sums(const Tensor& input, const Tensor& target,
                             const MaybeTensor& class_weight, const LossOptions& options) {
  const bool is_wide = input.scalar_type() == at::kDouble || target.scalar_type() == at::kDouble;
  Tensor logits = converted(input, is_wide ? at::kDouble : at::kFloat);
  const auto [given, counts, strays] = ExpandedTarget(logits, target, options.ignore_index);
  const bool is_softmax = options.activation == Activation::softmax;
  // Before the activation too, so that a NaN which is left out has no gradient.
  if (counts.defined()) logits = at::where(is_softmax ? counts.any(1, true) : counts, logits, 0);
  const Tensor p = is_softmax                                  ? logits.softmax(1)
                   : options.activation == Activation::sigmoid ? logits.sigmoid()
                                                               : logits;
  const Tensor& t = given;

  const auto over_positions = [&](const Tensor& terms) {
    const Tensor by_sample =
        terms.unsqueeze(-1).flatten(2).sum(2).expand_symint({-1, p.sym_size(1)});
    return options.batch ? by_sample.sum(0, true) : by_sample;
  };
  const auto sum = [&, &counts = counts](const Tensor& terms) {
    return over_positions(counts.defined() ? at::where(counts, terms, 0) : terms);
  };
  Tensors sums = {sum(p * t)};
  if (options.overlap == Overlap::plain_sums) {
    sums.insert(sums.end(), {sum(p), sum(t)});
  } else {
    sums.push_back(sum(options.overlap == Overlap::dice ? p + t - 2 * p * t : (p - t).square()));
  }
  if (options.has_entropy) {
    for (const Tensor& terms :
         composite_entropy(logits, t, class_weight, is_softmax, strays.defined()))
      sums.push_back(sum(terms));
  } else if (sums.size() < 3) {
    sums.push_back(options.overlap == Overlap::tanimoto_with_complement ? sum((1 - p) * (1 - t))
                                                                        : at::zeros_like(sums[0]));
  }

  Tensor all = at::stack(sums, 2);
  const auto report = [&](const Tensor& counted, const char* message) {
    Tensor faults = counted > 0;
    if (!options.include_background && !options.has_entropy)
      faults = at::constant_pad_nd(faults.slice(1, 1), {1, 0});
    all = reporting(faults.unsqueeze(2), all, message);
  };
  const auto is_no_probability = [](const Tensor& values) {
    return (values.detach() - 0.5).abs() > kMostFromHalf;
  };
  if (strays.defined()) {
    report(over_positions(strays),
           "foldnorm: target has a label that is neither a class nor ignore_index");
  } else {
    report(sum(is_no_probability(t)),
           "foldnorm: target has a value far outside 0 to 1. Divide a mask by its "
           "largest value, or pass that as ignore_index");
  }
  if (options.activation == Activation::none) {
    report(sum(is_no_probability(p)),
           "foldnorm: input has a value far outside 0 to 1. Logits need an "
           "activation, 'sigmoid' or 'softmax'");
  }
  return all;
}

inline Tensor composite_score(const Tensor& sums, const MaybeTensor& weight,
                              const LossOptions& options, double eps) {
  // A background that is left out goes first, or a 0 / 0 of its own would reach the gradient.
  const Tensor scored = options.include_background ? sums : sums.slice(1, 1);
  const Tensors each = (options.batch ? scored.select(0, 0) : scored).unbind(-1);
  const Tensor mismatch = each[1] + options.eps_gap;
  // Whichever form has the smaller numerator, since the other's derivative cancels.
  const auto loss_beside = [&](const Tensor& agreement) {
    const Tensor total = agreement + mismatch;
    return at::where(mismatch < agreement, mismatch / total, 1 - agreement / total);
  };
  Tensor losses = loss_beside(each[0] * (options.is_dice() ? 2 : 1) + eps);
  if (options.overlap == Overlap::tanimoto_with_complement)
    losses = (losses + loss_beside(each[2] + eps)) / 2;
  Tensor overlap = weighted_and_reduced(losses, weight, options.reduction);
  if (!options.has_entropy) return overlap;
  const Tensor shares = sums.select(2, 3).sum();
  const Tensor entropy = sums.select(2, 2).sum() / at::where(shares == 0, 1, shares);
  return overlap * options.overlap_weight + entropy * options.entropy_weight;
}

inline Tensor composite_loss(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                             const MaybeTensor& class_weight, const LossOptions& options,
                             double eps) {
  Tensor sums = composite_sums(input, target, class_weight, options);
  return options.reduction == Reduction::unscored ? sums
                                                  : composite_score(sums, weight, options, eps);
}

}  // namespace foldnorm::binding
