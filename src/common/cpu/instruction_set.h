// The CPU kernels are built once for each instruction set, and chosen at run time.
#pragma once

#include <string_view>

#include "common/plan/cpu.h"
#include "foldnorm/context.h"

namespace foldnorm::cpu {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

std::string_view name_of(InstructionSet set);

// The best that this build has and this processor runs, or the one that FOLDNORM_CPU names.
InstructionSet instruction_set();

// Each operator has a specialization in its family's cpu/kernels.cpp.
template <InstructionSet kSet, class Args>
void run(const Args& args, const plan::CpuPlan& plan, ParallelFor parallel_for,
         std::byte* workspace);

#define FOLDNORM_DEFINE_CPU_KERNEL(Args, kernel)                                           \
  template <>                                                                              \
  void run<InstructionSet::FOLDNORM_ISA>(const Args& args, const plan::CpuPlan& plan,      \
                                         ParallelFor parallel_for, std::byte* workspace) { \
    FOLDNORM_ISA::kernel(args, plan, parallel_for, workspace);                             \
  }

}  // namespace foldnorm::cpu
