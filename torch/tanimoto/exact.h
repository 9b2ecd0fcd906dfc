// Tanimoto similarity with the bits of PyTorch's eager expression.
#pragma once

#include "tanimoto/operators.h"

namespace foldnorm::binding {

// Fills the results that are defined: by one fused pass if it can, and else by the expression.
void exact_tanimoto(const Tensor& x, const Tensor& y, at::IntArrayRef dims, double eps,
                    const Tensor& similarity, const Tensor& sums);

inline void log_eager_expression(const char* reason) {
  if (PlanLog::active()) PlanLog::add(std::string("eager expression, since ") + reason);
}

}  // namespace foldnorm::binding
