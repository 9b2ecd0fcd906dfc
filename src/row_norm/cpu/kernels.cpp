// Compiled once for each instruction set.
#include "row_norm/cpu/backward.h"
#include "row_norm/cpu/channel_norm.h"
#include "row_norm/cpu/conditioned.h"
#include "row_norm/cpu/forward.h"

namespace foldnorm::cpu {

FOLDNORM_DEFINE_CPU_KERNEL(RowNormForward, row_norm_forward)
FOLDNORM_DEFINE_CPU_KERNEL(RowNormBackward, row_norm_backward)
FOLDNORM_DEFINE_CPU_KERNEL(ChannelNormForward, channel_norm_forward)
FOLDNORM_DEFINE_CPU_KERNEL(ChannelNormBackward, channel_norm_backward)
FOLDNORM_DEFINE_CPU_KERNEL(ConditionedNormForward, conditioned_forward)
FOLDNORM_DEFINE_CPU_KERNEL(ConditionedNormBackward, conditioned_backward)

}  // namespace foldnorm::cpu
