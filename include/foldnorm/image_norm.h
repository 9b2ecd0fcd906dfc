// GroupNorm, InstanceNorm, BatchNorm and the EvoNorms: normalization, gate and affine step in one
// operator.
#pragma once

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

// A group is some adjacent channels of one sample. An instance is one channel of one sample.
enum class ImageFormula : std::uint8_t {
  group_norm,   // gate((x − group mean) / group deviation · weight + bias)
  evo_norm_s,   // gate(x) / group spread · weight + bias, and silu is x · sigmoid(v · x)
  evo_norm_b0,  // x / max(batch deviation, v · x + instance deviation) · weight + bias
  evo_norm_b1,  // the same with (x + 1) · instance root mean square on the right
  evo_norm_b2,  // the same with instance root mean square − x
  batch_norm,   // group_norm, where a group is one channel of all samples
};

// These take sides, a residual and leaky_relu. With n for the norm after its weight and bias, they
// give gate(n(x + input_bias) · (1 + scale) + shift + residual).
constexpr bool is_norm_then_gate(ImageFormula formula) {
  return formula == ImageFormula::group_norm || formula == ImageFormula::batch_norm;
}

// Variances are biased, and eps is under the root. `none` is 1.
enum class Spread : std::uint8_t { deviation, root_mean_square, none };

// Arrays are indexed by sample, channel and position. Their channels or their positions are
// adjacent. No size is 0.
struct ImageNorm {
  ImageFormula formula = ImageFormula::group_norm;
  Gate gate = Gate::none;             // not for the B formulas
  Spread spread = Spread::deviation;  // only for evo_norm_s
  bool training = true;               // if not, the running statistics stand for the batch's
  std::int64_t samples = 0;
  int channels = 0;
  std::int64_t positions = 0;
  int groups = 1;  // divides `channels`, and equals it for the B formulas and batch_norm
  ConstVolume input = {};
  ConstVector weight = {};  // absent: 1
  ConstVector bias = {};    // absent: 0
  ConstVector v = {};       // absent: 1
  float eps = 1e-5F;
  float negative_slope = 0.01F;  // of leaky_relu
  // The *sides*, each optional: a row of channels for each sample, or one for all. Not in groups.
  ConstRows input_bias = {};
  ConstRows scale = {};
  ConstRows shift = {};
};

// Beside those of its groups.
constexpr bool has_batch_statistics(ImageFormula formula) {
  switch (formula) {
    case ImageFormula::group_norm:
    case ImageFormula::evo_norm_s:
    case ImageFormula::batch_norm:
      return false;
    case ImageFormula::evo_norm_b0:
    case ImageFormula::evo_norm_b1:
    case ImageFormula::evo_norm_b2:
      break;
  }
  return true;
}

// The floats that a forward pass leaves for its backward pass.
constexpr std::int64_t statistics_size(const ImageNorm& problem) {
  if (problem.formula == ImageFormula::evo_norm_s && problem.spread == Spread::none) return 0;
  if (problem.formula == ImageFormula::batch_norm) return std::int64_t{2} * problem.channels;
  return 2 * (problem.samples + (has_batch_statistics(problem.formula) ? 1 : 0)) * problem.groups;
}

struct ImageNormForward {
  ImageNorm problem;
  Volume output = {};           // must not overlap the input
  float* statistics = nullptr;  // statistics_size() floats, aligned to 8 bytes
  // The B formulas and batch_norm. Training moves it toward the unbiased variance, if there is one
  // and the batch has two values or more for each channel.
  Vector running_var = {};
  float momentum = 0.1F;
  Vector running_mean = {};   // batch_norm, likewise
  ConstVolume residual = {};  // optional
};

// Whether the output's sign tells the gate's slope, so that a residual need not be kept.
constexpr bool output_tells_gate(Gate gate, float negative_slope) {
  return gate == Gate::relu || (gate == Gate::leaky_relu && negative_slope > 0);
}

// Each gradient is optional.
struct ImageNormBackward {
  ImageNorm problem;
  const float* statistics = nullptr;
  ConstVolume grad_output = {};
  Volume grad_input = {};
  Vector grad_weight = {};
  Vector grad_bias = {};
  Vector grad_v = {};  // needs v
  // Each needs its side. A stride of 0 sums over the samples, for a side that has one too.
  Rows grad_input_bias = {};
  Rows grad_scale = {};
  Rows grad_shift = {};
  // Both are needed after a residual and a gate. Without a gate, grad_output is the residual's
  // gradient, and both stay absent.
  ConstVolume output_or_residual = {};  // the output if output_tells_gate()
  Volume grad_residual = {};
};

FOLDNORM_DECLARE_OPERATOR(ImageNormForward);
FOLDNORM_DECLARE_OPERATOR(ImageNormBackward);

}  // namespace foldnorm
