// The operators' signatures, which match their schemas in operators.cpp.
#pragma once

#include "common/activations.h"

namespace foldnorm::binding {

using GroupNormOp = Tensor(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                           const MaybeTensor& bias, double eps, MaybeName activation,
                           MaybeDType out_dtype, std::optional<double> negative_slope,
                           const MaybeTensor& input_bias, const MaybeTensor& residual,
                           const MaybeTensor& scale, const MaybeTensor& shift);

// Of instance_norm and batch_norm. `measures`: it takes the input's statistics, not the running.
using RunningNormOp = Tensor(const Tensor& input, const MaybeTensor& running_mean,
                             const MaybeTensor& running_var, const MaybeTensor& weight,
                             const MaybeTensor& bias, bool measures, double momentum, double eps,
                             MaybeName activation, MaybeDType out_dtype,
                             std::optional<double> negative_slope, const MaybeTensor& input_bias,
                             const MaybeTensor& residual);

using EvoNormSOp = Tensor(const Tensor& input, std::int64_t groups, const MaybeTensor& weight,
                          const MaybeTensor& bias, const MaybeTensor& v, double eps,
                          MaybeName activation, MaybeName spread, const MaybeTensor& gated);

using EvoNormBOp = Tensor(const Tensor& input, std::string_view variant, const MaybeTensor& weight,
                          const MaybeTensor& bias, const MaybeTensor& v, const Tensor& running_var,
                          bool training, double momentum, double eps);

using OutputAndStatistics = std::tuple<Tensor, Tensor>;

using ImageForwardOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                           const MaybeTensor& bias, const MaybeTensor& v,
                                           const MaybeTensor& running_var, at::IntArrayRef options,
                                           double eps, at::ScalarType out_dtype,
                                           double negative_slope, const MaybeTensor& running_mean,
                                           const MaybeTensor& input_bias, const MaybeTensor& scale,
                                           const MaybeTensor& shift, const MaybeTensor& residual);

// The same for an EvoNorm in training, where it moves running_var.
using ImageUpdateOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                          const MaybeTensor& bias, const MaybeTensor& v,
                                          const Tensor& running_var, at::IntArrayRef options,
                                          double eps, double momentum);

// And for a BatchNorm.
using BatchUpdateOp = OutputAndStatistics(const Tensor& input, const MaybeTensor& weight,
                                          const MaybeTensor& bias, const Tensor& running_mean,
                                          const Tensor& running_var, at::IntArrayRef options,
                                          double eps, double momentum, at::ScalarType out_dtype,
                                          double negative_slope, const MaybeTensor& input_bias,
                                          const MaybeTensor& residual);

// Gives, in order, the gradients of the input, weight, bias, v and sides that are wanted, and then
// the residual's if there is `output_or_residual`.
using ImageBackwardOp = Tensors(const Tensor& grad_output, const Tensor& input,
                                const MaybeTensor& weight, const MaybeTensor& bias,
                                const MaybeTensor& v, const Tensor& statistics,
                                at::IntArrayRef options, std::array<bool, 4> wanted,
                                double negative_slope, const MaybeTensor& input_bias,
                                const MaybeTensor& scale, const MaybeTensor& shift,
                                std::array<bool, 3> wanted_sides,
                                const MaybeTensor& output_or_residual);

}  // namespace foldnorm::binding
