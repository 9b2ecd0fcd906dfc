// Copies from global to shared memory that use no registers. Below sm_80 they are plain copies.
#pragma once

#include "common/cuda/cluster.cuh"
#include "common/cuda/pack.cuh"

namespace foldnorm::cuda {

// Starts copying one aligned pack.
__device__ __forceinline__ void copy_async(char* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
#else
  Pack<DType::float32>::load(from).store(to);
#endif
}

// The same for 8 or 16 bytes, by way of L1.
template <int kBytes>
__device__ __forceinline__ void copy_cached_async(char* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
               "n"(kBytes)
               : "memory");
#else
  Pack<DType::float32, kBytes / 4>::load(from).store(to);
#endif
}

// Copies the first `bytes` of a pack, an even number, and waits for the last two if they are half a
// word. cp.async has a form for this, but compute-sanitizer takes that for a read of the whole
// pack.
__device__ __forceinline__ void copy_start_of_pack(char* to, const char* from, int bytes) {
  int at = 0;
#if __CUDA_ARCH__ >= 800
#pragma unroll 1
  for (; at + 4 <= bytes; at += 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + at)),
                 "l"(from + at)
                 : "memory");
  }
#endif
#pragma unroll 1
  for (; at < bytes; at += 2) {
    *reinterpret_cast<std::uint16_t*>(to + at) = *reinterpret_cast<const std::uint16_t*>(from + at);
  }
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups of copies but the newest `pending`, at most 3.
__device__ __forceinline__ void await_copy_groups(int pending) {
#if __CUDA_ARCH__ >= 800
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  asm volatile("cp.async.wait_group 3;" ::: "memory");
#endif
}

}  // namespace foldnorm::cuda
