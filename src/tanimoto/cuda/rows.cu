// Tanimoto between rows.
#include "tanimoto/cuda/row_pairs.cuh"
#include "tanimoto/formulas.h"

namespace foldnorm::cuda {

template <>
void run(const TanimotoForward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace) {
  run_pairs<Tanimoto>(args, plan, context, workspace);
}

template <>
void run(const TanimotoBackward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace) {
  run_pairs<Tanimoto>(args, plan, context, workspace);
}

}  // namespace foldnorm::cuda
