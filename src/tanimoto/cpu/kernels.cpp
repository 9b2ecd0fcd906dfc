// Compiled once for each instruction set.
#include "tanimoto/cpu/columns.h"
#include "tanimoto/cpu/rows.h"

namespace foldnorm::cpu {

FOLDNORM_DEFINE_CPU_KERNEL(TanimotoForward, tanimoto_forward)
FOLDNORM_DEFINE_CPU_KERNEL(TanimotoBackward, tanimoto_backward)
FOLDNORM_DEFINE_CPU_KERNEL(ColumnTanimotoForward, column_tanimoto_forward)
FOLDNORM_DEFINE_CPU_KERNEL(ColumnTanimotoBackward, column_tanimoto_backward)
FOLDNORM_DEFINE_CPU_KERNEL(PairwiseTanimoto, pairwise_tanimoto)

}  // namespace foldnorm::cpu
