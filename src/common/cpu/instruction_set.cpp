#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/cpu/dispatch.h"

namespace foldnorm::cpu {
namespace {

bool processor_runs(InstructionSet set) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (set == InstructionSet::avx2) return has_avx2;
  if (set == InstructionSet::avx512) {
    return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return set == InstructionSet::baseline;
}

InstructionSet choose() {
  std::vector<InstructionSet> found;
  std::ranges::copy_if(kBuiltSets, std::back_inserter(found), processor_runs);
  if (found.empty()) {
    throw std::invalid_argument(
        "foldnorm: the CPU kernels were built for another processor. Build them again here");
  }
  const char* wanted = std::getenv("FOLDNORM_CPU");
  if (wanted == nullptr || *wanted == '\0') return found.back();
  std::string names;
  for (const InstructionSet candidate : found) {
    if (name_of(candidate) == wanted) return candidate;
    names += (names.empty() ? "" : ", ") + std::string(name_of(candidate));
  }
  throw std::invalid_argument("foldnorm: FOLDNORM_CPU is '" + std::string(wanted) +
                              "', and of this build, this processor runs: " + names);
}

}  // namespace

std::string_view name_of(InstructionSet set) {
  if (set == InstructionSet::avx512) return "avx512";
  return set == InstructionSet::avx2 ? "avx2" : "baseline";
}

InstructionSet instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

}  // namespace foldnorm::cpu
