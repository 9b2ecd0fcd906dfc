// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "routing.h"

namespace foldnorm::binding {

using MaybeDType = std::optional<at::ScalarType>;
using Tensors = std::vector<Tensor>;

// Gives the output, and then the sum if there is a residual.
using RowNormOp = Tensors(const Tensor& input, const MaybeTensor& residual,
                          c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                          const MaybeTensor& bias, std::optional<double> eps, bool centered,
                          double weight_offset, MaybeDType out_dtype);

using LayerNormInPlaceOp = void(Tensor& input, c10::SymIntArrayRef normalized_shape,
                                const MaybeTensor& weight, const MaybeTensor& bias, double eps);

// Gives the same, and then the statistics if `save` is set.
using RowNormForwardOp = Tensors(const Tensor& input, const MaybeTensor& residual,
                                 const MaybeTensor& weight, const MaybeTensor& bias,
                                 std::int64_t dims, bool centered, double eps, double weight_offset,
                                 at::ScalarType out_dtype, bool save, bool of_channels);

// Gives, in order, the gradients whose dtype is named.
using RowNormBackwardOp = Tensors(const Tensor& grad_output, const MaybeTensor& grad_sum,
                                  const Tensor& input, const MaybeTensor& weight,
                                  const Tensor& statistics, std::int64_t dims, bool centered,
                                  double weight_offset, MaybeDType for_input,
                                  MaybeDType for_residual, MaybeDType for_weight,
                                  MaybeDType for_bias, bool of_channels);

using TanimotoOp = Tensor(const Tensor& x, const Tensor& y, at::OptionalIntArrayRef dim, double eps,
                          bool keepdim, bool exact);

using TanimotoSumsOp = Tensors(const Tensor& x, const Tensor& y, at::OptionalIntArrayRef dim,
                               bool keepdim);

using PairwiseTanimotoOp = Tensor(const Tensor& x, const MaybeTensor& y, double eps);

// For tensors of one rank and dtype, and ascending `dims`. Gives the similarity if there is an
// `eps`, and then the three sums in one tensor if `save` is set.
using TanimotoForwardOp = Tensors(const Tensor& x, const Tensor& y, at::IntArrayRef dims,
                                  std::optional<double> eps, bool save, bool exact);

// Gives, in order, the gradients that are asked for. Without `sums`, `grad` is theirs.
using TanimotoBackwardOp = Tensors(const Tensor& grad, const Tensor& x, const Tensor& y,
                                   const MaybeTensor& sums, at::IntArrayRef dims, double eps,
                                   bool for_x, bool for_y);

// For tensors of one dtype whose batch dimensions broadcast.
using PairwiseOp = Tensor(const Tensor& x, const Tensor& y, double eps);

using OverlapLossOp = Tensor(const Tensor& input, const Tensor& target, std::string_view overlap,
                             std::optional<std::string_view> activation,
                             std::optional<std::int64_t> ignore_index, bool include_background,
                             const MaybeTensor& weight, bool batch, double eps,
                             std::string_view reduction);

// Labels have one dimension less than the input. Gives the loss and the sums.
using LossForwardOp = std::tuple<Tensor, Tensor>(const Tensor& input, const Tensor& target,
                                                 const MaybeTensor& weight, at::IntArrayRef options,
                                                 double eps);

using LossBackwardOp = Tensor(const Tensor& grad, const Tensor& input, const Tensor& target,
                              const MaybeTensor& weight, const Tensor& sums,
                              at::IntArrayRef options, double eps, bool by_target);

using ChannelNormOp = Tensor(const Tensor& input, const MaybeTensor& weight,
                             const MaybeTensor& bias, std::optional<double> eps, bool centered,
                             MaybeDType out_dtype);

using GroupNormOp = Tensor(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                           const MaybeTensor& bias, double eps,
                           std::optional<std::string_view> activation, MaybeDType out_dtype);

using EvoNormSOp = Tensor(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                          const MaybeTensor& bias, const MaybeTensor& v, double eps,
                          std::optional<std::string_view> activation,
                          std::optional<std::string_view> spread, const MaybeTensor& gated);

using EvoNormBOp = Tensor(const Tensor& input, std::string_view variant, const MaybeTensor& weight,
                          const MaybeTensor& bias, const MaybeTensor& v, const Tensor& running_var,
                          bool training, double momentum, double eps);

using OutputAndStatistics = std::tuple<Tensor, Tensor>;

using ImageForwardOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                           const MaybeTensor& bias, const MaybeTensor& v,
                                           const MaybeTensor& running_var, at::IntArrayRef options,
                                           double eps, at::ScalarType out_dtype);

// The same in training, where it moves running_var.
using ImageUpdateOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                          const MaybeTensor& bias, const MaybeTensor& v,
                                          const Tensor& running_var, at::IntArrayRef options,
                                          double eps, double momentum);

// Gives, in order, the gradients of the input, weight, bias and v that are wanted.
using ImageBackwardOp = Tensors(const Tensor& grad_output, const Tensor& input,
                                const MaybeTensor& weight, const MaybeTensor& bias,
                                const MaybeTensor& v, const Tensor& statistics,
                                at::IntArrayRef options, std::array<bool, 4> wanted);

// The dimensions [rank - dims, rank).
inline at::DimVector last_dimensions(const Tensor& tensor, std::int64_t dims) {
  at::DimVector last(dims);
  std::iota(last.begin(), last.end(), tensor.dim() - dims);
  return last;
}

// The result keeps the input's layout, but torch.func's wrappers know only the contiguous one.
inline Tensor laid_out_like(const Tensor& result, const Tensor& input) {
  if (memory_format_of(input) == at::MemoryFormat::Contiguous) return result.contiguous();
  return result.movedim(1, -1).contiguous().movedim(-1, 1);
}

// A sum that has overflowed would turn whatever it divides into a plausible 0.
inline Tensor nan_if_overflowed(const Tensor& sum) { return sum.nan_to_num(NAN, NAN, NAN); }

// Less its mean over `dims`. Counting from an element keeps a constant exact at any size, and the
// second centring removes what rounding left of the mean.
inline Tensor deviations_over(const Tensor& values, at::IntArrayRef dims) {
  const Tensor fixed = values.detach();
  Tensor first = fixed;
  for (const std::int64_t dim : dims) first = first.slice(dim, 0, 1);
  const Tensor nearly = values - (first + (fixed - first).mean(dims, true));
  return nearly - nearly.mean(dims, true);
}

// The dtype of the composite forms' arithmetic.
inline at::ScalarType working_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace foldnorm::binding
