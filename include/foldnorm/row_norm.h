// LayerNorm and RMSNorm over each row of a matrix. Every operand may have its own dtype.
#pragma once

#include <limits>

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

enum class Norm : std::uint8_t { layer, rms };

// What is done with a row once it is folded, beside the weight and bias. A backward pass needs its
// forward pass's.
struct RowEpilogue {
  Gate activation = Gate::none;  // after the weight and bias
  // If not 0, Norm::rms scales a row to this Euclidean length, and not to the root of its width.
  float length = 0;
  float most_rstd = std::numeric_limits<float>::infinity();  // a row is scaled by no more

  bool operator==(const RowEpilogue&) const = default;
};

constexpr bool is_fused(const RowEpilogue& epilogue) { return epilogue != RowEpilogue{}; }

// output = epilogue(normalize(input [+ residual]) * (weight_offset + weight) + bias)
struct RowNormForward {
  Norm norm = Norm::layer;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  ConstRows input = {};
  ConstRows residual = {};  // optional, together with `sum`
  ConstVector weight = {};  // optional: without it the scale is 1
  ConstVector bias = {};    // optional
  float eps = 1e-5F;
  float weight_offset = 0;
  Rows output = {};       // may be `input` itself
  Rows sum = {};          // input + residual; what is normalized is this rounded value
  float* mean = nullptr;  // optional, one a row, for the backward pass; not written for Norm::rms
  float* rstd = nullptr;  // optional, one a row
  RowEpilogue epilogue = {};
};

// Every gradient is optional, and one that is absent costs nothing.
struct RowNormBackward {
  Norm norm = Norm::layer;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  ConstRows input = {};  // what was normalized: the forward's `sum` if it had a residual
  ConstRows grad_output = {};
  ConstRows grad_sum = {};  // optional; added to grad_input
  ConstVector weight = {};
  float weight_offset = 0;
  const float* mean = nullptr;  // not read for Norm::rms
  const float* rstd = nullptr;
  Rows grad_input = {};
  Rows grad_residual = {};  // grad_input once more, for a residual of another dtype
  Vector grad_weight = {};
  Vector grad_bias = {};
  RowEpilogue epilogue = {};
  ConstVector bias = {};  // only a fused epilogue needs it
};

// A workspace is at most 0.6 times the size of `input` plus 8 bytes for each column, or 2.25 MiB.
FOLDNORM_DECLARE_OPERATOR(RowNormForward);
FOLDNORM_DECLARE_OPERATOR(RowNormBackward);

}  // namespace foldnorm
