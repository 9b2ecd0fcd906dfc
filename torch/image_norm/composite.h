// The image norms in ordinary ATen operators: for float64, other devices, torch.func, activations
// that are not fused, and forward and higher derivatives.
#pragma once

#include "foldnorm/image_norm.h"
#include "image_norm/operators.h"
#include "image_norm/sides.h"

namespace foldnorm::binding {

constexpr double kUsualSlope = 0.01;  // PyTorch's

struct ImageOptions {
  ImageFormula formula;
  Gate gate = Gate::none;
  Spread spread = Spread::deviation;
  bool training = true;
  std::int64_t groups = 0;              // 0: one for each channel
  double negative_slope = kUsualSlope;  // an argument of its own, beside the list

  [[nodiscard]] std::array<std::int64_t, 5> as_list() const {
    return {static_cast<int>(formula), static_cast<int>(gate), static_cast<int>(spread),
            training ? 1 : 0, groups};
  }

  static ImageOptions from_list(at::IntArrayRef list, double negative_slope = kUsualSlope) {
    TORCH_CHECK(list.size() == 5, "foldnorm: options is ", list, ", but must have 5 values");
    return {checked_option("formula", list[0], ImageFormula::batch_norm),
            checked_option("gate", list[1], Gate::leaky_relu),
            checked_option("spread", list[2], Spread::none),
            list[3] != 0,
            list[4],
            negative_slope};
  }

  [[nodiscard]] Tensor activated(const Tensor& values) const {
    return gate == Gate::leaky_relu ? at::leaky_relu(values, negative_slope)
                                    : composite_activation(gate, values);
  }

  [[nodiscard]] bool output_tells_gate() const {
    return foldnorm::output_tells_gate(gate, static_cast<float>(negative_slope));
  }

  [[nodiscard]] c10::SymInt groups_of(const Tensor& input) const {
    return groups == 0 ? input.sym_size(1) : c10::SymInt(groups);
  }
};

struct ImageOperands {
  Tensor input;
  MaybeTensor weight;
  MaybeTensor bias;
  MaybeTensor v;
  MaybeTensor input_bias;
  MaybeTensor scale;
  MaybeTensor shift;
  MaybeTensor residual;
};

class CompositeImageNorm {
 public:
  CompositeImageNorm(const ImageOperands& operands, const ImageOptions& options, double eps)
      : operands_(operands), options_(options), eps_(eps), x_(in_groups(operands.input)) {
    if (present(operands.input_bias)) x_ = x_ + by_instance(*operands.input_bias);
  }

  // What is normalized, as (sample, group, channel in it, position).
  [[nodiscard]] const Tensor& input() const { return x_; }

  // Biased, for each channel.
  [[nodiscard]] Tensor batch_variance() const {
    return nan_if_overflowed(centered({0, 3}).square().mean(at::IntArrayRef{0, 3}));
  }

  // `of_batch` is the batch's deviation for the B formulas, and for a frozen BatchNorm each
  // channel's mean and inverse deviation. `gated` replaces the gate of evo_norm_s.
  [[nodiscard]] Tensor output(const MaybeTensor& of_batch, const MaybeTensor& gated = {}) const {
    Tensor result;
    if (is_norm_then_gate(options_.formula)) {
      result = affine(standardized(of_batch));
      if (present(operands_.scale)) result = result * (1 + by_instance(*operands_.scale));
      if (present(operands_.shift)) result = result + by_instance(*operands_.shift);
      if (present(operands_.residual)) result = result + in_groups(*operands_.residual);
      result = gate(result);
    } else if (options_.formula == ImageFormula::evo_norm_s) {
      result = present(gated) ? in_groups(*gated) : gate(x_);
      if (options_.spread != Spread::none)
        result =
            result / root_mean_square(options_.spread == Spread::deviation ? centered({2, 3}) : x_);
      result = affine(result);
    } else {
      result = affine(x_ / at::maximum(by_channel(of_batch.value()), right_of_maximum()));
    }
    return laid_out_like(result.reshape_as(operands_.input), operands_.input);
  }

 private:
  // As (sample, group, channel in it, position).
  [[nodiscard]] Tensor in_groups(const Tensor& tensor) const {
    const c10::SymInt groups = options_.groups_of(tensor);
    return tensor.to(working_dtype(operands_.input))
        .unsqueeze(-1)
        .flatten(2)
        .unflatten_symint(1, {groups, options_.groups == 0 ? 1 : tensor.sym_size(1) / groups});
  }

  [[nodiscard]] Tensor by_channel(const Tensor& values) const {
    return values.to(x_.scalar_type()).reshape_symint({x_.sym_size(1), x_.sym_size(2), 1});
  }

  [[nodiscard]] Tensor by_instance(const Tensor& side) const {
    const Tensor rows = side_as_rows(side, operands_.input).to(x_.scalar_type());
    return rows.unflatten_symint(1, {x_.sym_size(1), x_.sym_size(2), 1});
  }

  [[nodiscard]] Tensor standardized(const MaybeTensor& of_batch) const {
    if (present(of_batch))
      return (x_ - by_channel(of_batch->select(1, 0))) * by_channel(of_batch->select(1, 1));
    if (options_.formula == ImageFormula::batch_norm)
      return centered({0, 3}) / by_channel((batch_variance() + eps_).sqrt());
    const Tensor deviations = centered({2, 3});
    return deviations / root_mean_square(deviations);
  }

  [[nodiscard]] Tensor centered(at::IntArrayRef dims) const { return deviations_over(x_, dims); }

  [[nodiscard]] Tensor root_mean_square(const Tensor& values) const {
    return nan_if_overflowed(values.square().mean({2, 3}, true) + eps_).sqrt();
  }

  [[nodiscard]] Tensor times(const Tensor& values, const MaybeTensor& factor) const {
    return present(factor) ? values * by_channel(*factor) : values;
  }

  [[nodiscard]] Tensor affine(const Tensor& values) const {
    const Tensor scaled = times(values, operands_.weight);
    return present(operands_.bias) ? scaled + by_channel(*operands_.bias) : scaled;
  }

  [[nodiscard]] Tensor gate(const Tensor& values) const {
    if (options_.gate == Gate::silu) return values * times(values, operands_.v).sigmoid();
    return options_.activated(values);
  }

  [[nodiscard]] Tensor right_of_maximum() const {
    if (options_.formula == ImageFormula::evo_norm_b0)
      return times(x_, operands_.v) + root_mean_square(centered({2, 3}));
    if (options_.formula == ImageFormula::evo_norm_b1) return (x_ + 1) * root_mean_square(x_);
    return root_mean_square(x_) - x_;
  }

  const ImageOperands& operands_;
  ImageOptions options_;
  double eps_;
  Tensor x_;
};

}  // namespace foldnorm::binding
