// The losses' streamed kernels, one launch each.
#pragma once

#include "common/cuda/device.h"
#include "loss/plan/plan.h"

namespace foldnorm::cuda {

// `partials` is [group][class][piece of that group].
void fold_planes(const OverlapLoss& problem, const plan::LossPlan& plan, void* partials,
                 const Context& context);
void map_planes(const OverlapLossBackward& args, const plan::LossPlan& plan,
                const Context& context);

}  // namespace foldnorm::cuda
