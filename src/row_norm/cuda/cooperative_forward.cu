// The forward pass of rows that no cluster holds, in one read. Each block stays on an SM
// with its columns' parameters, and its piece of a row waits in registers for the grid reduction.
#include "common/cuda/async_copy.cuh"
#include "row_norm/cuda/grid_reduction.cuh"
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

constexpr int K = plan::kCooperativeForward.holds;
constexpr int kThreads = plan::kCooperativeForward.max_threads;

// Some of a thread's packs, of which the first `count` elements are inside the row.
template <int N, int kPacks>
struct Part {
  int count;

  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    return sum_packs<N, kPacks, kSums>(add, [&](int k) { return k * N < count; });
  }
};

// A few packs at a time, since registers could not hold them all as floats.
template <class Math, DType D>
__device__ __forceinline__ auto fold_packs(const Pack<D> (&packs)[K], int count) {
  constexpr int kElements = 16;
  constexpr int N = kPackElements<D>;
  typename Math::Statistic total = {};
  unrolled<K * N / kElements>([&](int part) {
    // The first part always runs. Unless the assembler knows that the row's loads were awaited, it
    // has each pack of the map wait for the next row's.
    if (part > 0 && part * kElements >= count) return;
    float x[kElements];
    unrolled<kElements / N>([&](int k) { packs[part * kElements / N + k].unpack(x + k * N); });
    const auto own =
        fold_slice<Math>(Part<N, kElements / N>{min(count - part * kElements, kElements)}, x);
    total = part == 0 ? own : merge(total, own);
  });
  return total;
}

// A thread's share of a weight or bias: the first kHeld packs in registers, the rest in slots of
// shared memory that it alone uses. Those are ready after await_copy_groups().
template <DType P, int N, int kHeld>
class CooperativeParameter {
 public:
  using Values = Pack<P, N>;

  __device__ __forceinline__ CooperativeParameter(const PackSlice<N, K, int>& slice,
                                                  const ConstVector& vector, float absent,
                                                  char* slots)
      : slots_(slots + threadIdx.x * Values::kBytes) {
    const auto source = [&](int k) {
      return static_cast<const char*>(vector.data) + (slice.first + k * kWarp * N) * kSizeOf<P>;
    };
    unrolled<kHeld>([&](int k) {
      held_[k] = vector.data != nullptr && slice.has_pack(k) ? Values::load(source(k))
                                                             : Values::filled(absent);
    });
#pragma unroll 1
    for (int k = kHeld; slice.has_pack(k); ++k) {
      if (vector.data == nullptr) {
        Values::filled(absent).store(slot(k));
        continue;
      }
      unrolled<Values::kBytes / kPackBytes>(
          [&](int i) { copy_async(slot(k) + i * kPackBytes, source(k) + i * kPackBytes); });
    }
    close_copy_group();
  }

  __device__ __forceinline__ Values operator[](int k) {
    if (k >= kHeld) return Values::load(slot(k));
    if constexpr (kSizeOf<P> < 4) keep_packed(held_[k]);
    return held_[k];
  }

 private:
  __device__ __forceinline__ char* slot(int k) const {
    return slots_ + (k - kHeld) * kThreads * Values::kBytes;
  }

  char* slots_;
  Values held_[kHeld + 1];
};

// The grid is pieces by row blocks. `mailboxes` is [row][piece].
template <class Math, DType D, DType P>
__global__ void __launch_bounds__(kThreads, 1)
    cooperative_forward(const __grid_constant__ RowNormForward args, int packs, int packs_ahead,
                        int fold_bytes, float inverse_width, float4* mailboxes) {
  constexpr int N = kPackElements<D>;
  constexpr int kStep = kWarp * kPackBytes;
  constexpr int kParameterBytes = N * kSizeOf<P>;
  PackSlice<N, K, int> slice(static_cast<int>(args.width), packs, blockIdx.x);
  const auto start = [&](const auto& rows, std::int64_t row) {
    return computed_once(address(rows, row, slice.first, kSizeOf<D>));
  };
  Pack<D> input[K] = {};
  const char* from = start(args.input, blockIdx.y);
  slice.for_each_pack([&](int k) { input[k] = Pack<D>::stream(from + k * kStep); });
  char* slots = shared_memory() + fold_bytes;
  CooperativeParameter<P, N, 0> weight(slice, args.weight, kNoWeight, slots);
  CooperativeParameter<P, N, plan::kCooperativeBiasBytes / kParameterBytes> bias(
      slice, args.bias, kNoBias, slots + packs * kThreads * kParameterBytes);
  const float offset = offset_of_weight(args);
  TeamFold fold(shared_memory(), 1);

  for (std::int64_t row = blockIdx.y; row < args.rows; row += gridDim.y) {
    slice.count = computed_once(slice.count);  // or every predicate would be kept in a register
    const auto own = fold_packs<Math>(input, slice.count);
    const bool has_next = row + gridDim.y < args.rows;
    from = start(args.input, has_next ? row + gridDim.y : row);
    // Memory would be idle during the grid reduction, and L2 is the only room left.
#pragma unroll 1
    for (int k = 0; has_next && k < packs_ahead && slice.has_pack(k); ++k)
      prefetch(from + k * kStep);
    const auto total =
        fold(grid_reduce(fold(own), mailboxes + row * gridDim.x, blockIdx.x, gridDim.x));
    const RowScale scale = Math::scale(total, inverse_width, args.eps);
    if (slice.first == 0) Math::save(args, row, scale);

    await_copy_groups(0);
    char* to = start(args.output, row);
    slice.for_each_pack([&](int k) {
      keep_packed(input[k]);
      const auto weights = weight[k];
      const auto biases = bias[k];
      float y[N];
      Math::Epilogue::with_formula(args.epilogue, [&](auto epilogue) {
        input[k].for_each(0, [&](int j, float x) {
          y[j] = epilogue.output(Math::normalize(x, scale), weights[j] + offset, biases[j]);
        });
      });
      Pack<D>::round(y).store_global(to + k * kStep);
      if (has_next) input[k] = Pack<D>::stream(from + k * kStep);
    });
  }
}

}  // namespace

void launch_cooperative(const RowNormForward& args, const plan::RowPass& pass,
                        const Context& context, std::byte* mailboxes) {
  const Geometry& geometry = pass.geometry;
  const Launch shape = {.grid = dim3(geometry.pieces, geometry.row_blocks),
                        .block = dim3(kThreads),
                        .shared_bytes = pass.shared_bytes,
                        .all_at_once = true};
  with_affine_variant<1>(args, pass, [&](auto math, auto data, auto parameters, auto /*index*/) {
    launch<cooperative_forward<decltype(math), decltype(data)::value, decltype(parameters)::value>>(
        shape, context, args, geometry.packs, pass.packs_ahead, geometry.fold_bytes(),
        inverse_of(args.width), reinterpret_cast<float4*>(mailboxes));
  });
}

}  // namespace foldnorm::cuda
