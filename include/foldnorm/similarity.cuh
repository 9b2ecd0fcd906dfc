// Makes a Similarity from its formula, on the kernels and plans of Tanimoto. A Formula has:
//
//   using Totals = Sums<N>;                                      N is 1 to 4
//   static Totals terms(float x, float y);                       what a pair adds to the sums
//   static float result(Totals sums, float eps);
//   static Totals by_sums(Totals sums, float eps);               the result's derivatives
//   static float by_x(Totals slopes, float x, float y);          Σ slopes[i] · ∂terms[i] / ∂x
//   static float by_y(Totals slopes, float x, float y);
//
// Each function is FOLDNORM_INLINE, and an expression for the sums reads them as `sums[i]`.
#pragma once

#include "foldnorm/similarity.h"
#include "tanimoto/cuda/row_pairs.cuh"
#include "tanimoto/cuda/similarity_formula.cuh"

namespace foldnorm {

template <class Formula>
constexpr Similarity similarity_of() {
  using Op = FormulaOp<Formula>;
  const auto forward = [](const TanimotoForward& args, const Context& context,
                          const WorkspaceSource& source) {
    const std::optional plan = plan::checked_plan(args, context, cuda::architecture_on<Op>);
    if (!plan) return run_plainly<Op>(args, context);
    const std::size_t bytes = plan->workspace_bytes();
    cuda::run_pairs<Op>(args, *plan, context, bytes > 0 ? source(bytes).data() : nullptr);
  };
  const auto backward = [](const TanimotoBackward& args, const Context& context) {
    const std::optional plan = plan::checked_plan(args, context, cuda::architecture_on<Op>);
    if (!plan) return run_plainly<Op>(args, context);
    cuda::run_pairs<Op>(args, *plan, context, nullptr);
  };
  return {Op::kSums, forward, backward};
}

}  // namespace foldnorm
