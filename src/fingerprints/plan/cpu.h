// How the fingerprint searches are shared out on the CPU.
#pragma once

#include "common/plan/cpu.h"

namespace foldnorm::plan {

// A block of fingerprint queries stays in L1, and is whole vectors of queries.
inline constexpr int kCpuQueryBytes = 32 << 10;
inline constexpr int kCpuMostQueries = 256;
inline constexpr int kCpuQueryLanes = 16;

}  // namespace foldnorm::plan
