#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace foldnorm::cpu {

// A build for one processor leaves out the others' kKernels, whose addresses are then null.
namespace baseline {
[[gnu::weak, gnu::visibility("hidden")]] extern const Kernels kKernels;
extern const SearchKernels kSearchKernels;
}  // namespace baseline
namespace avx2 {
[[gnu::weak, gnu::visibility("hidden")]] extern const Kernels kKernels;
extern const SearchKernels kSearchKernels;
}  // namespace avx2
namespace avx512 {
[[gnu::weak, gnu::visibility("hidden")]] extern const Kernels kKernels;
extern const SearchKernels kSearchKernels;
}  // namespace avx512

namespace {

// From the plainest to the best.
std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found = {&baseline::kKernels};
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kKernels);
  }
#endif
  return found;
}

const Kernels& choose() {
  std::vector<const Kernels*> found = runnable();
  std::erase(found, nullptr);
  if (found.empty()) {
    throw std::invalid_argument(
        "foldnorm: the CPU kernels were built for another processor. Build them again here");
  }
  const char* wanted = std::getenv("FOLDNORM_CPU");
  if (wanted == nullptr || *wanted == '\0') return *found.back();
  std::string names;
  for (const Kernels* candidate : found) {
    if (candidate->instruction_set == wanted) return *candidate;
    names += (names.empty() ? "" : ", ") + std::string(candidate->instruction_set);
  }
  throw std::invalid_argument("foldnorm: FOLDNORM_CPU is '" + std::string(wanted) +
                              "', and of this build, this processor runs: " + names);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

const SearchKernels& search_kernels() {
#ifdef __x86_64__
  if (&kernels() == &avx512::kKernels && __builtin_cpu_supports("avx512vpopcntdq"))
    return avx512::kSearchKernels;
  if (&kernels() != &baseline::kKernels) return avx2::kSearchKernels;
#endif
  return baseline::kSearchKernels;
}

}  // namespace foldnorm::cpu
