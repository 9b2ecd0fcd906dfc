// Tanimoto between rows.
#include "cuda/row_pairs.cuh"
#include "ops/tanimoto.h"

namespace foldnorm::cuda {

void run(const TanimotoForward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace) {
  run_pairs<Tanimoto>(args, plan, context, workspace);
}

void run(const TanimotoBackward& args, const plan::TanimotoPlan& plan, const Context& context,
         std::byte* workspace) {
  run_pairs<Tanimoto>(args, plan, context, workspace);
}

}  // namespace foldnorm::cuda
