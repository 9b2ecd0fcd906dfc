// The fastest plain read and copy that we know: what the operators are measured against.
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace foldnorm::cuda {
namespace {

// One pack a thread in blocks of this size beat two or four packs, and other blocks, on an H100.
constexpr int kThreads = 256;

__global__ void move_packs(const uint4* source, uint4* destination, std::int64_t packs,
                           unsigned never) {
  const std::int64_t own = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (own >= packs) return;
  const auto held = Pack<DType::float32>::stream(source + own);
  if (destination != nullptr) held.store(destination + own);
  // A use that the compiler cannot rule out, or it would drop the load of a plain read.
  if (((held.word[0] | held.word[1] | held.word[2] | held.word[3]) & never) != 0) __trap();
}

}  // namespace

void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context) {
  static_cast<void>(card(context.cuda_device));
  const auto packs = static_cast<std::int64_t>(bytes / kPackBytes);
  launch<move_packs>({.grid = dim3(ceil_div(packs, kThreads)), .block = dim3(kThreads)}, context,
                     static_cast<const uint4*>(source), static_cast<uint4*>(destination), packs,
                     0U);
}

}  // namespace foldnorm::cuda
