// The fastest plain read and copy that we know: what the operators are measured against.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "plan/forced.h"

namespace foldnorm::cuda {
namespace {

using Bytes = Pack<DType::float32>;

template <int K>
__global__ void move_packs(const uint4* source, uint4* destination, std::int64_t packs,
                           unsigned never) {
  const std::int64_t first = std::int64_t{blockIdx.x} * K * blockDim.x + threadIdx.x;
  Bytes held[K] = {};
#pragma unroll
  for (int k = 0; k < K; ++k) {
    if (first + k * blockDim.x < packs) held[k] = Bytes::stream(source + first + k * blockDim.x);
  }
  unsigned bits = 0;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    if (destination != nullptr && first + k * blockDim.x < packs)
      held[k].store(destination + first + k * blockDim.x);
    for (const unsigned word : held[k].word) bits |= word;
  }
  // A use that the compiler cannot rule out, or it would drop the loads of a plain read.
  if ((bits & never) != 0) __trap();
}

}  // namespace

void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context) {
  static_cast<void>(card(context.cuda_device));
  const plan::Forced forced = plan::Forced::parse(context.forced_plan);
  const auto packs = static_cast<std::int64_t>(bytes / kPackBytes);
  const int threads = forced.threads.value_or(256);
  with_index<3>(std::min(forced.packs.value_or(1) / 2, 2), [&](auto index) {
    constexpr int K = 1 << decltype(index)::value;
    launch<move_packs<K>>({.grid = dim3(ceil_div(packs, K * threads)), .block = dim3(threads)},
                          context, static_cast<const uint4*>(source),
                          static_cast<uint4*>(destination), packs, 0U);
  });
}

}  // namespace foldnorm::cuda
