// Names what made a loss meaningless. The kernels call these only once they know that something
// did.
#pragma once

#include "foldnorm/overlap_loss.h"

namespace foldnorm::cpu {

// Throws std::invalid_argument for the first label that is neither a class nor ignored.
void check_labels(const OverlapLoss& problem);

// The same for a negative weight, or an element that counts and is no probability. It returns if a
// loss is NaN only because an operand is.
void check_values(const OverlapLoss& problem);

}  // namespace foldnorm::cpu
