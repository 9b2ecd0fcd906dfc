// The fastest plain read and copy that we know: what the operators are measured against.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"

namespace foldnorm::cuda {
namespace {

// On an H100, one pack a thread beats two or four. Blocks of 128 to 512 are within 0.4%.
constexpr int kThreads = 256;

template <bool kCopies>
__global__ void move_packs(const uint4* source, uint4* destination, std::int64_t packs,
                           unsigned never) {
  using Words = Pack<DType::float32>;
  const std::int64_t own = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_previous_kernel();
  if (own >= packs) return;
  if constexpr (kCopies) {
    Words::stream(source + own).store(destination + own);
  } else {
    const Words held = Words::scan(source + own);
    // A use that the compiler cannot rule out, or it would drop the load.
    if (((held.word[0] | held.word[1] | held.word[2] | held.word[3]) & never) != 0) __trap();
  }
}

}  // namespace

void move_bytes(const void* source, void* destination, std::size_t bytes, bool overlaps,
                const Context& context) {
  const auto packs = static_cast<std::int64_t>(bytes / kPackBytes);
  const Launch shape = {.grid = dim3(ceil_div(packs, kThreads)),
                        .block = dim3(kThreads),
                        .overlaps = card(context.cuda_device).overlaps_launches && overlaps};
  with_index<2>(destination != nullptr ? 1 : 0, [&](auto copies) {
    launch<move_packs<decltype(copies)::value != 0>>(shape, context,
                                                     static_cast<const uint4*>(source),
                                                     static_cast<uint4*>(destination), packs, 0U);
  });
}

}  // namespace foldnorm::cuda
