// Calls the chosen instruction set's kernel, among those that the build has.
#pragma once

#include <array>

#include "common/cpu/instruction_set.h"

namespace foldnorm::cpu {

// From the plainest to the best.
inline constexpr auto kBuiltSets = [] {
  using enum InstructionSet;
  return std::array{FOLDNORM_BUILT_SETS};
}();

template <class Args, std::size_t kIndex = 0>
void dispatch(const Args& args, const plan::CpuPlan& plan, ParallelFor parallel_for,
              std::byte* workspace) {
  if (instruction_set() == kBuiltSets[kIndex]) {
    run<kBuiltSets[kIndex]>(args, plan, parallel_for, workspace);
  } else if constexpr (kIndex + 1 < kBuiltSets.size()) {
    dispatch<Args, kIndex + 1>(args, plan, parallel_for, workspace);
  }
}

}  // namespace foldnorm::cpu
