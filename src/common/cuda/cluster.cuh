// Messages between the blocks of a cluster: a remote store that reports to the receiver's barrier.
// That is about 0.5 µs quicker than a cluster-wide barrier. Below sm_90 no plan has a cluster.
//
// PTX is written out because <cuda/ptx> adds 3.5 s to every file and architecture.
#pragma once

#include <cstdint>

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define FOLDNORM_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FOLDNORM_SM90_ASM(...) static_cast<void>(0)
#endif

namespace foldnorm::cuda {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ unsigned cluster_rank() {
  unsigned rank = 0;
  FOLDNORM_SM90_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Sets up two barriers. Every thread calls this, and later await_open_mailboxes().
__device__ __forceinline__ void open_mailboxes(std::uint64_t* barriers, bool is_first_thread) {
  if (is_first_thread) {
    FOLDNORM_SM90_ASM(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        "mbarrier.init.shared::cta.b64 [%0 + 8], 1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barriers)) : "memory");
  }
  __syncthreads();
  FOLDNORM_SM90_ASM("barrier.cluster.arrive.relaxed.aligned;" :: : "memory");
}

__device__ __forceinline__ void await_open_mailboxes() {
  FOLDNORM_SM90_ASM("barrier.cluster.wait.aligned;" :: : "memory");
}

__device__ __forceinline__ void expect_mail(std::uint64_t* barrier, unsigned bytes) {
  FOLDNORM_SM90_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

// Where the block of `rank` has what this one has at `address`.
__device__ __forceinline__ unsigned address_in(unsigned rank, unsigned address) {
  FOLDNORM_SM90_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// `slot` and `barrier` are addresses in the receiver.
__device__ __forceinline__ void send_mail(unsigned slot, float4 message, unsigned barrier) {
  FOLDNORM_SM90_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      "    [%0], {%2, %3, %4, %5}, [%1];" ::"r"(slot),
      "r"(barrier), "f"(message.x), "f"(message.y), "f"(message.z), "f"(message.w) : "memory");
}

__device__ __forceinline__ void await_mail(unsigned barrier, unsigned parity) {
  unsigned arrived = 1;
  do {
    FOLDNORM_SM90_ASM(
        "{ .reg .pred done;"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
        "  selp.u32 %0, 1, 0, done; }" : "=r"(arrived) : "r"(barrier),
        "r"(parity) : "memory");
  } while (arrived == 0);
  __syncwarp();
}

}  // namespace foldnorm::cuda
