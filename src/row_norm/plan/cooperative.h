// The plan of a forward pass that spreads each row over many SMs.
#pragma once

#include "row_norm/plan/plan.h"

namespace foldnorm::plan {

// For aligned rows of one dtype without a residual. Nothing if the card cannot hold a row, or if
// reading twice is quicker.
std::optional<RowPass> plan_cooperative(const RowNormForward& args, const Card& card,
                                        const RowForced& forced);

}  // namespace foldnorm::plan
