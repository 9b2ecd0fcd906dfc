// The CPU kernels. They are built once for each instruction set, and chosen at run time.
#pragma once

#include <string_view>

#include "plan/cpu.h"

namespace foldnorm::cpu {

template <class Args>
using Kernel = void (*)(const Args&, const plan::CpuPlan&, ParallelFor, std::byte* workspace);

struct Kernels {
  std::string_view instruction_set;
  Kernel<RowNormForward> row_norm_forward;
  Kernel<RowNormBackward> row_norm_backward;
  Kernel<TanimotoForward> tanimoto_forward;
  Kernel<TanimotoBackward> tanimoto_backward;
};

// The best that this processor runs, or the one that FOLDNORM_CPU names.
const Kernels& kernels();

inline auto kernel_for(const RowNormForward& /*args*/) { return kernels().row_norm_forward; }
inline auto kernel_for(const RowNormBackward& /*args*/) { return kernels().row_norm_backward; }
inline auto kernel_for(const TanimotoForward& /*args*/) { return kernels().tanimoto_forward; }
inline auto kernel_for(const TanimotoBackward& /*args*/) { return kernels().tanimoto_backward; }

}  // namespace foldnorm::cpu
