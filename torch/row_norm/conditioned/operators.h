// The row norms with sides: their operands and options, and the operators' signatures, which match
// their schemas in operators.cpp.
#pragma once

#include "common/activations.h"
#include "foldnorm/conditioned_norm.h"

namespace foldnorm::binding {

// A row is the last dimension. All but the input and the residual broadcast along the others.
struct ConditionedOperands {
  Tensor input;
  MaybeTensor residual;
  MaybeTensor weight;
  MaybeTensor bias;
  MaybeTensor scale;
  MaybeTensor shift;
  MaybeTensor gate;
  MaybeTensor cos;
  MaybeTensor sin;
};

struct ConditionedOptions {
  Conditioning conditioning = Conditioning::modulation;
  bool centered = false;
  Gate activation = Gate::none;
  bool opens_by_sigmoid = false;
  bool interleaved = false;
  double weight_offset = 0;  // an argument of its own, beside the list

  [[nodiscard]] std::array<std::int64_t, 5> as_list() const {
    return {static_cast<int>(conditioning), centered ? 1 : 0, static_cast<int>(activation),
            opens_by_sigmoid ? 1 : 0, interleaved ? 1 : 0};
  }

  static ConditionedOptions from_list(at::IntArrayRef list, double weight_offset) {
    TORCH_CHECK(list.size() == 5, "foldnorm: options is ", list, ", but must have 5 values");
    return {checked_option("conditioning", list[0], Conditioning::rotation),
            list[1] != 0,
            checked_option("gate", list[2], Gate::gelu),
            list[3] != 0,
            list[4] != 0,
            weight_offset};
  }
};

// Checks the parameters and the sides, whose rows have that shape, and runs the norm.
Tensors condition_rows(const ConditionedOperands& operands, c10::SymIntArrayRef shape,
                       const ConditionedOptions& options, std::optional<double> eps,
                       MaybeDType out_dtype);

using GatedRmsNormOp = Tensor(const Tensor& input, const Tensor& gate,
                              c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                              std::optional<double> eps, std::string_view activation,
                              bool norm_before_gate, double weight_offset, MaybeDType out_dtype);

using RotaryRmsNormOp = Tensor(const Tensor& input, const MaybeTensor& weight, const Tensor& cos,
                               const Tensor& sin, std::optional<double> eps, bool interleaved,
                               double weight_offset, MaybeDType out_dtype);

// Gives the output, the sum if there is a residual, and the statistics if `save` is set.
using ConditionedForwardOp = Tensors(const Tensor& input, const MaybeTensor& residual,
                                     const MaybeTensor& weight, const MaybeTensor& bias,
                                     const MaybeTensor& scale, const MaybeTensor& shift,
                                     const MaybeTensor& gate, const MaybeTensor& cos,
                                     const MaybeTensor& sin, at::IntArrayRef options, double eps,
                                     double weight_offset, at::ScalarType out_dtype, bool save);

// `normalized` is the sum or else the input, and `branch` the input beside a sum. It gives, in
// order, the gradients whose dtype is named, and then those of the weight, bias, scale, shift and
// gate whose bits are set in `wanted`.
using ConditionedBackwardOp = Tensors(const Tensor& grad_output, const MaybeTensor& grad_sum,
                                      const Tensor& normalized, const MaybeTensor& branch,
                                      const MaybeTensor& weight, const MaybeTensor& bias,
                                      const MaybeTensor& scale, const MaybeTensor& shift,
                                      const MaybeTensor& gate, const MaybeTensor& cos,
                                      const MaybeTensor& sin, const Tensor& statistics,
                                      at::IntArrayRef options, double weight_offset,
                                      MaybeDType for_input, MaybeDType for_residual,
                                      std::int64_t wanted);

}  // namespace foldnorm::binding
