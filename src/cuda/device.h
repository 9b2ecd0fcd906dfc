// The CUDA side as plain C++ sees it. A build without nvcc has absent.cpp behind it.
#pragma once

#include "foldnorm/context.h"
#include "plan/channel_norm.h"
#include "plan/column_tanimoto.h"
#include "plan/exact_tanimoto.h"
#include "plan/image_norm.h"
#include "plan/overlap_loss.h"
#include "plan/row_norm.h"
#include "plan/tanimoto.h"

namespace foldnorm::cuda {

// Read once for each device.
const plan::Card& card(int device);

// Each operator's arguments and its plan.
#define FOLDNORM_FOR_EACH_OPERATOR(DO)   \
  DO(RowNormForward, RowNormPlan)        \
  DO(RowNormBackward, RowNormPlan)       \
  DO(TanimotoForward, TanimotoPlan)      \
  DO(TanimotoBackward, TanimotoPlan)     \
  DO(ExactTanimotoForward, ExactPlan)    \
  DO(ColumnTanimotoForward, ColumnPlan)  \
  DO(ColumnTanimotoBackward, ColumnPlan) \
  DO(PairwiseTanimoto, PairwisePlan)     \
  DO(OverlapLossForward, LossPlan)       \
  DO(OverlapLossBackward, LossPlan)      \
  DO(ImageNormForward, ImagePlan)        \
  DO(ImageNormBackward, ImagePlan)       \
  DO(ChannelNormForward, ChannelPlan)    \
  DO(ChannelNormBackward, ChannelPlan)

#define FOLDNORM_DECLARE_RUN(Args, Plan) \
  void run(const Args& args, const plan::Plan& plan, const Context& context, std::byte* workspace);
FOLDNORM_FOR_EACH_OPERATOR(FOLDNORM_DECLARE_RUN)

bool is_capturing(const Context& context);
void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context);

}  // namespace foldnorm::cuda
