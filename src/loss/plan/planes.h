// The plan of a loss whose planes can be streamed.
#pragma once

#include "loss/plan/plan.h"

namespace foldnorm::plan {

// `gradient` is null for the forward pass.
std::optional<LossPlan> plan_planes(const OverlapLoss& problem, const Volume* gradient,
                                    const Card& card, const LossForced& forced);

}  // namespace foldnorm::plan
