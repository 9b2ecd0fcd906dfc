// Joins the pieces of a row that no cluster holds, through global memory. The blocks must all run
// at once, and each mailbox is used once and starts as zeros.
#pragma once

#include "common/cuda/team_fold.cuh"

namespace foldnorm::cuda {

// A message and the mark that it has come are one 16-byte access, so no fence is needed.
__device__ __forceinline__ void post(float4* mailbox, float4 message) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 all;"
      "  mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 all, {low, high};"
      "  st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(mailbox),
      "f"(message.x), "f"(message.y), "f"(message.z), "f"(1.0F)
      : "memory");
}

__device__ __forceinline__ float4 await_post(const float4* mailbox) {
  float4 message;
  do {
    asm volatile(
        "{ .reg .b64 low, high; .reg .b128 all;"
        "  ld.relaxed.gpu.global.b128 all, [%4];"
        "  mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
        : "=f"(message.x), "=f"(message.y), "=f"(message.z), "=f"(message.w)
        : "l"(mailbox)
        : "memory");
  } while (message.w == 0);
  return message;
}

// Posts this piece's statistic, and shares out all pieces' over the team for it to fold.
template <class Statistic>
__device__ __forceinline__ Statistic grid_reduce(const Statistic& of_piece, float4* mailboxes,
                                                 unsigned piece, unsigned pieces) {
  static_assert(sizeof(Statistic) < sizeof(float4));
  if (threadIdx.x == 0) post(mailboxes + piece, to_slot(of_piece));
  Statistic own = {};
#pragma unroll 1
  for (unsigned from = threadIdx.x; from < pieces; from += blockDim.x) {
    const auto next = from_slot<Statistic>(await_post(mailboxes + from));
    own = from == threadIdx.x ? next : merge(own, next);
  }
  __syncwarp();
  return own;
}

}  // namespace foldnorm::cuda
