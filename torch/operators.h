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
                                 at::ScalarType out_dtype, bool save);

// Gives, in order, the gradients whose dtype is named.
using RowNormBackwardOp = Tensors(const Tensor& grad_output, const MaybeTensor& grad_sum,
                                  const Tensor& input, const MaybeTensor& weight,
                                  const Tensor& statistics, std::int64_t dims, bool centered,
                                  double weight_offset, MaybeDType for_input,
                                  MaybeDType for_residual, MaybeDType for_weight,
                                  MaybeDType for_bias);

using TanimotoOp = Tensor(const Tensor& x, const Tensor& y, at::OptionalIntArrayRef dim, double eps,
                          bool keepdim, bool exact);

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

// Labels have one dimension less than the input. Gives the loss and the sums.
using LossForwardOp = std::tuple<Tensor, Tensor>(const Tensor& input, const Tensor& target,
                                                 const MaybeTensor& weight, at::IntArrayRef options,
                                                 double eps);

using LossBackwardOp = Tensor(const Tensor& grad, const Tensor& input, const Tensor& target,
                              const MaybeTensor& weight, const Tensor& sums,
                              at::IntArrayRef options, double eps, bool by_target);

// The dimensions [rank - dims, rank).
inline at::DimVector last_dimensions(const Tensor& tensor, std::int64_t dims) {
  at::DimVector last(dims);
  std::iota(last.begin(), last.end(), tensor.dim() - dims);
  return last;
}

// The dtype of the composite forms' arithmetic.
inline at::ScalarType working_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace foldnorm::binding
