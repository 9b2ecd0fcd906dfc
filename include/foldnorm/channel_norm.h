// LayerNorm and RMSNorm over the channels at each position, where the positions are adjacent. With
// adjacent channels instead, each position is a row for row_norm.h.
#pragma once

#include "foldnorm/row_norm.h"

namespace foldnorm {

// Arrays are indexed by sample, channel and position. No size is 0.
struct ChannelNorm {
  Norm norm = Norm::layer;
  std::int64_t samples = 0;
  int channels = 0;  // at most most_norm_channels()
  std::int64_t positions = 0;
  ConstVolume input = {};
  ConstVector weight = {};  // optional
  RowEpilogue epilogue = {};
};

struct ChannelNormForward {
  ChannelNorm problem;
  ConstVector bias = {};  // optional
  float eps = 1e-5F;
  Volume output = {};
  // Optional, for the backward pass: one for each sample and position. RMSNorm has no mean.
  float* mean = nullptr;
  float* rstd = nullptr;
};

// Each gradient is optional.
struct ChannelNormBackward {
  ChannelNorm problem;
  const float* mean = nullptr;
  const float* rstd = nullptr;
  ConstVolume grad_output = {};  // its channels or its positions are adjacent
  Volume grad_input = {};
  Vector grad_weight = {};
  Vector grad_bias = {};
  ConstVector bias = {};  // only a fused epilogue needs it
};

// A card holds all channels of a position on chip: 2,700 on an H100, or 2,100 if the epilogue is
// fused.
FOLDNORM_API int most_norm_channels(const Context& context, const RowEpilogue& epilogue = {});

FOLDNORM_DECLARE_OPERATOR(ChannelNormForward);
FOLDNORM_DECLARE_OPERATOR(ChannelNormBackward);

}  // namespace foldnorm
