// Compiled once for each instruction set.
#include "cpu/row_norm_backward.h"
#include "cpu/row_norm_forward.h"
#include "cpu/tanimoto.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

extern const Kernels kKernels = {FOLDNORM_ISA_NAME, row_norm_forward, row_norm_backward,
                                 tanimoto_forward, tanimoto_backward};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
