// The operators that run on CUDA. Each is defined in a .cu file, or in absent.cpp.
#pragma once

#include "cuda/device.h"
#include "plan/channel_norm.h"
#include "plan/column_tanimoto.h"
#include "plan/exact_tanimoto.h"
#include "plan/fingerprints.h"
#include "plan/image_norm.h"
#include "plan/overlap_loss.h"
#include "plan/row_norm.h"
#include "plan/tanimoto.h"

namespace foldnorm::cuda {

// Each operator's arguments and its plan.
#define FOLDNORM_FOR_EACH_OPERATOR(DO)   \
  DO(RowNormForward, RowNormPlan)        \
  DO(RowNormBackward, RowNormPlan)       \
  DO(TanimotoForward, TanimotoPlan)      \
  DO(TanimotoBackward, TanimotoPlan)     \
  DO(ExactTanimotoForward, ExactPlan)    \
  DO(ColumnTanimotoForward, ColumnPlan)  \
  DO(ColumnTanimotoBackward, ColumnPlan) \
  DO(QueryTanimotoBackward, ColumnPlan)  \
  DO(PairwiseTanimoto, PairwisePlan)     \
  DO(OverlapLossForward, LossPlan)       \
  DO(OverlapLossBackward, LossPlan)      \
  DO(ImageNormForward, ImagePlan)        \
  DO(ImageNormBackward, ImagePlan)       \
  DO(ChannelNormForward, ChannelPlan)    \
  DO(ChannelNormBackward, ChannelPlan)   \
  DO(FingerprintScores, ScanPlan)        \
  DO(FingerprintTopK, TopKPlan)          \
  DO(FingerprintsWithin, ScanPlan)

#define FOLDNORM_DECLARE_RUN(Args, Plan) \
  void run(const Args& args, const plan::Plan& plan, const Context& context, std::byte* workspace);
FOLDNORM_FOR_EACH_OPERATOR(FOLDNORM_DECLARE_RUN)

}  // namespace foldnorm::cuda
