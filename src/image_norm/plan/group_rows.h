// The plan of a forward pass that takes each group of a dense NCHW image as one row.
#pragma once

#include "image_norm/plan/plan.h"

namespace foldnorm::plan {

// Nothing if the operands do not allow it, or if the problem is large.
std::optional<GroupRows> plan_group_rows(const ImageNormForward& args, const Card& card,
                                         const ImageForced& forced);

}  // namespace foldnorm::plan
