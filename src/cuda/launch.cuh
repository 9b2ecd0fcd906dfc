// Checked kernel launches, and the overlap of one launch with the one before it.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <utility>

#include "cuda/cluster.cuh"
#include "cuda/device.h"

namespace foldnorm::cuda {

// Throws std::runtime_error with the cause.
void check(cudaError_t status, const char* action);

struct Launch {
  dim3 grid;
  dim3 block;
  dim3 cluster = {1, 1, 1};
  int shared_bytes = 0;
  // Starts while the call's previous kernel still runs, so the kernel must await_previous_kernel().
  // Never set for a call's first kernel: the caller's own work is not overlapped.
  bool overlaps = false;
  bool all_at_once = false;  // a cooperative launch, for blocks that wait for each other
};

// `prepared` has a bit for each device on which the kernel's limits have been raised.
void launch(const void* kernel, std::atomic<std::uint64_t>& prepared, const Launch& shape,
            const Context& context, void** arguments);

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
