// Checked kernel launches, and the overlap of one launch with the one before it.
#pragma once

#include <atomic>
#include <utility>

#include "common/cuda/cluster.cuh"
#include "common/cuda/runtime.cuh"

namespace foldnorm::cuda {

void clear(void* memory, std::size_t bytes, const Context& context);

template <auto kKernel, class... Arguments>
void launch(const Launch& shape, const Context& context, Arguments... arguments) {
  static_assert(std::is_convertible_v<decltype(kKernel), void (*)(Arguments...)>);
  static std::atomic<std::uint64_t> prepared;
  void* pointers[] = {static_cast<void*>(&arguments)...};
  launch(reinterpret_cast<const void*>(kKernel), prepared, shape, context, pointers);
}

// Calls body(std::integral_constant<int, index>), for an index below kCount.
template <int kCount, class Body>
void with_index(int index, Body&& body) {
  if constexpr (kCount > 1) {
    if (index != kCount - 1) return with_index<kCount - 1>(index, body);
  }
  body(std::integral_constant<int, kCount - 1>{});
}

// Only for a next kernel of the same call. The blocks of another would settle unevenly beside this
// one's, which has cost it a fifth.
__device__ __forceinline__ void let_next_kernel_start() {
  FOLDNORM_SM90_ASM("griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ void await_previous_kernel() {
  FOLDNORM_SM90_ASM("griddepcontrol.wait;" :: : "memory");
}

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 packs[];
  return reinterpret_cast<char*>(packs);
}

}  // namespace foldnorm::cuda
