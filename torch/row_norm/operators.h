// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "row_norm/epilogue.h"

namespace foldnorm::binding {

// Gives the output, and then the sum if there is a residual. With a `length`, here and in
// ChannelNormOp, a row becomes length · x / max(‖x‖, eps).
using RowNormOp = Tensors(const Tensor& input, const MaybeTensor& residual,
                          c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                          const MaybeTensor& bias, std::optional<double> eps, bool centered,
                          double weight_offset, MaybeDType out_dtype, MaybeName activation,
                          std::optional<double> length, const MaybeTensor& scale,
                          const MaybeTensor& shift, const MaybeTensor& gate);

// Gives the output and then a view of the input. A residual stream that goes on from that view has
// its gradient added in the norm's own backward pass, and not in a pass of autograd's.
using RowNormOfStreamOp = Tensors(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                                  const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                                  bool centered, double weight_offset, at::ScalarType out_dtype);

using LayerNormInPlaceOp = void(Tensor& input, c10::SymIntArrayRef normalized_shape,
                                const MaybeTensor& weight, const MaybeTensor& bias, double eps);

// Gives the same, and then the statistics if `save` is set.
using RowNormForwardOp = Tensors(const Tensor& input, const MaybeTensor& residual,
                                 const MaybeTensor& weight, const MaybeTensor& bias,
                                 std::int64_t dims, bool centered, double eps, double weight_offset,
                                 at::ScalarType out_dtype, bool save, bool of_channels,
                                 EpilogueList epilogue);

// Gives, in order, the gradients whose dtype is named.
using RowNormBackwardOp = Tensors(const Tensor& grad_output, const MaybeTensor& grad_sum,
                                  const Tensor& input, const MaybeTensor& weight,
                                  const Tensor& statistics, std::int64_t dims, bool centered,
                                  double weight_offset, MaybeDType for_input,
                                  MaybeDType for_residual, MaybeDType for_weight,
                                  MaybeDType for_bias, bool of_channels, EpilogueList epilogue,
                                  const MaybeTensor& bias);

using ChannelNormOp = Tensor(const Tensor& input, const MaybeTensor& weight,
                             const MaybeTensor& bias, std::optional<double> eps, bool centered,
                             MaybeDType out_dtype, MaybeName activation,
                             std::optional<double> length);

}  // namespace foldnorm::binding
