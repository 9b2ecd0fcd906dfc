// Steers the compiler in loops over registers.
#pragma once

namespace foldnorm::cuda {

// Hides how a value was made. Otherwise the compiler saves a register by working the whole index
// out again at every use, and integer instructions run at half rate.
template <class T>
__device__ __forceinline__ T computed_once(T value) {
  if constexpr (sizeof(T) == 4) {  // NOLINT(bugprone-branch-clone): the constraints differ
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
  return value;
}

// Calls body(i) for i below kCount, unrolled. Arithmetic on elements outside the row is quicker
// than branching around it, so most loops run over all of a slice and only stores and sums ask.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace foldnorm::cuda
