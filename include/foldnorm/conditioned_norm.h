// LayerNorm and RMSNorm of rows that have *sides*: a scale and a shift, a gate, rotary tables, or a
// weight for each head.
#pragma once

#include "foldnorm/row_norm.h"

namespace foldnorm {

inline constexpr std::int64_t kMostConditionedWidth = 65536;
inline constexpr std::int64_t kMostRotaryWidth = 512;

// n is the norm with its weight and bias. All but the first are of Norm::rms, and have no bias.
enum class Conditioning : std::uint8_t {
  modulation,   // activation(n(total) · (1 + scale) + shift), with total = residual + gate · input
  gate_before,  // n(input · opening(gate))
  gate_after,   // n(input) · opening(gate)
  rotation,     // n(input) · cos + rotate(n(input)) · sin
};

// Rows have three indices, and each operand has a stride for each. Its columns are adjacent. The
// first index counts *sets* of rows. A side is the same for all rows of a set if its other two
// strides are 0, as those of the weight and the bias must be. There are fewer than 2^31 rows, and
// no size is 0.
struct ConditionedNorm {
  Conditioning conditioning = Conditioning::modulation;
  Norm norm = Norm::layer;
  Gate activation = Gate::none;   // of a modulation
  bool opens_by_sigmoid = false;  // and not by silu
  bool interleaved = false;       // rotate() maps neighbours (a, b) to (−b, a), and not halves
  int rotated = 0;                // the tables' width, which is even. Later columns pass
  std::array<std::int64_t, 3> rows = {};
  int width = 0;
  ConstVolume input = {};  // backward, after a residual: the forward pass's `sum`
  float weight_offset = 0;
  ConstVolume weight = {};  // optional, as are a modulation's bias, scale, shift and gate
  ConstVolume bias = {};
  ConstVolume scale = {};
  ConstVolume shift = {};
  ConstVolume gate = {};
  ConstVolume cos = {};
  ConstVolume sin = {};
};

// No result may overlap an operand.
struct ConditionedNormForward {
  ConditionedNorm problem;
  ConstVolume residual = {};  // of a modulation: optional, together with `sum`. A gate needs it
  float eps = 1e-5F;
  Volume output = {};
  Volume sum = {};         // the total; what is normalized is this rounded value
  Volume statistics = {};  // optional: two floats for each row, aligned to 8 bytes
};

// Each gradient is optional. A side's is summed over each set's rows if its last two strides are 0,
// which needs a side that is the same for them. That holds for the scale and the shift together, or
// for neither. The weight's and the bias's are also summed over the sets if their first stride is
// 0.
struct ConditionedNormBackward {
  ConditionedNorm problem;
  ConstVolume branch = {};  // the forward pass's input, for the gradient of a residual's gate
  ConstVolume statistics = {};
  ConstVolume grad_output = {};
  ConstVolume grad_sum = {};  // optional
  Volume grad_input = {};
  Volume grad_residual = {};
  Volume grad_weight = {};
  Volume grad_bias = {};
  Volume grad_scale = {};
  Volume grad_shift = {};
  Volume grad_gate = {};
};

FOLDNORM_DECLARE_OPERATOR(ConditionedNormForward);
FOLDNORM_DECLARE_OPERATOR(ConditionedNormBackward);

}  // namespace foldnorm
