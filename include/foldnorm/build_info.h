// What this copy of the library was built with.
#pragma once

#include <string_view>

#include "foldnorm/types.h"

namespace foldnorm {

struct BuildInfo {
  std::string_view cuda_version;         // empty in a CPU-only build
  std::string_view cuda_architectures;   // in CMake's notation
  std::string_view cpu_instruction_set;  // the one chosen for this processor
  std::string_view why_no_cuda;          // in a CPU-only build
};

FOLDNORM_API BuildInfo build_info();

}  // namespace foldnorm
