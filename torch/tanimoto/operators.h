// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "common/composite.h"

namespace foldnorm::binding {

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

}  // namespace foldnorm::binding
