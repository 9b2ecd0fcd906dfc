// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "common/composite.h"

namespace foldnorm::binding {

using MaybeNumber = std::optional<double>;
using TermsList = std::optional<at::ArrayRef<double>>;  // of LossOptions

// An `entropy_weight` adds the cross entropy.
using OverlapLossOp = Tensor(const Tensor& input, const Tensor& target, std::string_view overlap,
                             std::optional<std::string_view> activation,
                             std::optional<std::int64_t> ignore_index, bool include_background,
                             const MaybeTensor& weight, bool batch, double eps,
                             std::string_view reduction, MaybeNumber eps_below,
                             MaybeNumber overlap_weight, MaybeNumber entropy_weight,
                             const MaybeTensor& class_weight);

// Labels have one dimension less than the input. Gives the loss and the sums.
using LossForwardOp = std::tuple<Tensor, Tensor>(const Tensor& input, const Tensor& target,
                                                 const MaybeTensor& weight, at::IntArrayRef options,
                                                 double eps, TermsList terms,
                                                 const MaybeTensor& class_weight);

using LossBackwardOp = Tensor(const Tensor& grad, const Tensor& input, const Tensor& target,
                              const MaybeTensor& weight, const Tensor& sums,
                              at::IntArrayRef options, double eps, bool by_target, TermsList terms,
                              const MaybeTensor& class_weight);

}  // namespace foldnorm::binding
