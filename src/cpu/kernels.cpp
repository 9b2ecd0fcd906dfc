// Compiled once for each instruction set.
#include "cpu/channel_norm.h"
#include "cpu/column_tanimoto.h"
#include "cpu/image_norm.h"
#include "cpu/overlap_loss.h"
#include "cpu/row_norm_backward.h"
#include "cpu/row_norm_forward.h"
#include "cpu/tanimoto.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// Constant, so that none of this instruction set's code runs when the library is loaded.
extern constinit const Kernels kKernels = {
    FOLDNORM_ISA_NAME,
    {row_norm_forward, row_norm_backward, tanimoto_forward, tanimoto_backward,
     column_tanimoto_forward, column_tanimoto_backward, pairwise_tanimoto, overlap_loss_forward,
     overlap_loss_backward, image_norm_forward, image_norm_backward, channel_norm_forward,
     channel_norm_backward}};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
