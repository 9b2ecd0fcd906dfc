// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "common/composite.h"

namespace foldnorm::binding {

using GroupNormOp = Tensor(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                           const MaybeTensor& bias, double eps,
                           std::optional<std::string_view> activation, MaybeDType out_dtype,
                           std::optional<double> negative_slope);

using InstanceNormOp = Tensor(const Tensor& input, const MaybeTensor& running_mean,
                              const MaybeTensor& running_var, const MaybeTensor& weight,
                              const MaybeTensor& bias, bool use_input_stats, double momentum,
                              double eps, std::optional<std::string_view> activation,
                              MaybeDType out_dtype, std::optional<double> negative_slope);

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
                                           double eps, at::ScalarType out_dtype,
                                           double negative_slope);

// The same in training, where it moves running_var.
using ImageUpdateOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                          const MaybeTensor& bias, const MaybeTensor& v,
                                          const Tensor& running_var, at::IntArrayRef options,
                                          double eps, double momentum);

// Gives, in order, the gradients of the input, weight, bias and v that are wanted.
using ImageBackwardOp = Tensors(const Tensor& grad_output, const Tensor& input,
                                const MaybeTensor& weight, const MaybeTensor& bias,
                                const MaybeTensor& v, const Tensor& statistics,
                                at::IntArrayRef options, std::array<bool, 4> wanted,
                                double negative_slope);

}  // namespace foldnorm::binding
