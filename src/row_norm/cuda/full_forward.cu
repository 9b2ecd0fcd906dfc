// The register forward pass for the usual case: every thread is full, and the parameters are a
// module's own. It has the general kernel's bits in half the instructions.
#include "row_norm/cuda/full_fold.cuh"
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

struct FullArgs {
  const char* input;
  const char* weight;
  const char* bias;
  char* output;
  unsigned input_stride;  // bytes
  unsigned output_stride;
  unsigned rows;
  float inverse_width;
  float eps;
  float* mean;
  float* rstd;
  RowEpilogue epilogue;
};

template <int N, int K>
struct FullSlice {
  static constexpr int count = N * K;

  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    return sum_packs<N, K, kSums>(add, [](int /*k*/) { return true; });
  }
};

// Float32 parameters held beside a 16-bit row need more registers than several blocks would leave.
template <DType D, DType P>
constexpr int resident_blocks(plan::Variant variant) {
  return variant.preloads && kSizeOf<P> > kSizeOf<D> ? 1 : variant.blocks;
}

template <class Math, DType D, DType P, int kIndex>
__global__ void __launch_bounds__(plan::kFullForward[kIndex].max_threads,
                                  (resident_blocks<D, P>(plan::kFullForward[kIndex])))
    full_forward(const __grid_constant__ FullArgs args) {
  constexpr plan::Variant kVariant = plan::kFullForward[kIndex];
  constexpr int K = kVariant.holds;
  constexpr bool kPreloads = kVariant.preloads;
  constexpr int N = kPackElements<D>;
  using Parameters = Pack<P, N>;
  // In packs, and laid out as in PackSlice.
  const unsigned first =
      (blockIdx.y * blockDim.x + threadIdx.x / kWarp * kWarp) * K + threadIdx.x % kWarp;
  const unsigned step = kVariant.team == plan::Team::block || kVariant.team == plan::Team::cluster
                            ? kWarp
                            : team_lanes();
  const unsigned own_row = blockIdx.x * blockDim.y + threadIdx.y;
  const std::uint64_t row = min(own_row, args.rows - 1);

  Pack<D> input[K];
  const char* from = computed_once(args.input + row * args.input_stride + first * kPackBytes);
  await_previous_kernel();
  unrolled<K>([&](int k) { input[k] = Pack<D>::stream(from + k * step * kPackBytes); });
  const auto address_in = [&](const char* vector, int k) {
    return vector + (first + k * step) * Parameters::kBytes;
  };
  Parameters weights[K];
  Parameters biases[K];
  const auto load_parameters = [&](int k) {
    weights[k] = Parameters::load(address_in(args.weight, k));
    biases[k] =
        Math::kCentered ? Parameters::load(address_in(args.bias, k)) : Parameters::filled(kNoBias);
  };
  if constexpr (kPreloads) {
    unrolled<K>(load_parameters);
  } else if (warms_cache()) {
    unrolled<K>([&](int k) {
      prefetch(address_in(args.weight, k));
      if (Math::kCentered) prefetch(address_in(args.bias, k));
    });
  }
  const auto output = [&] {
    return computed_once(args.output + row * args.output_stride + first * kPackBytes);
  };
  // Where registers allow, all that comes after the fold is prepared while the row loads.
  char* to = kPreloads ? output() : nullptr;
  constexpr bool kQuick = kVariant.team != plan::Team::any;
  std::conditional_t<kQuick, FullFold<kVariant.team>, TeamFold> fold(shared_memory(), gridDim.y);
  const bool any_saved = args.rstd != nullptr || args.mean != nullptr;
  const unsigned saver = kQuick ? computed_once(any_saved ? first : 1) : first;

  float x[K * N];
  unrolled<K>([&](int k) { input[k].unpack(x + k * N); });
  const auto own = fold_slice<Math>(FullSlice<N, K>{}, x, [&] {
    if constexpr (K > 4) unpack_again(input, x);
  });
  const RowScale scale = Math::scale(fold.of_equals(own), args.inverse_width, args.eps);
  if constexpr (K > 4 || (kSizeOf<P> > kSizeOf<D> && !kPreloads)) unpack_again(input, x);
  if (own_row >= args.rows) return;

  if constexpr (!kPreloads) to = output();
  unrolled<K>([&](int k) {
    if constexpr (!kPreloads) load_parameters(k);
    float y[N];
    through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
      y[j] = epilogue.output(Math::normalize(x[k * N + j], scale), weights[k][j], biases[k][j]);
    });
    Pack<D>::round(y).store_global(to + k * step * kPackBytes);
  });
  if (saver == 0) Math::save(args, row, scale);
}

}  // namespace

void launch_full(const RowNormForward& args, const plan::RowPass& pass, const Context& context) {
  const int size = size_of(args.input.dtype);
  const FullArgs full = {static_cast<const char*>(args.input.data),
                         static_cast<const char*>(args.weight.data),
                         static_cast<const char*>(args.bias.data),
                         static_cast<char*>(args.output.data),
                         static_cast<unsigned>(args.input.stride * size),
                         static_cast<unsigned>(args.output.stride * size),
                         static_cast<unsigned>(args.rows),
                         inverse_of(args.width),
                         args.eps,
                         args.mean,
                         args.rstd,
                         args.epilogue};
  with_affine_variant<plan::kFullForward.size()>(
      args, pass, [&](auto math, auto data, auto parameters, auto index) {
        launch<full_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                            decltype(index)::value>>(register_launch(pass), context, full);
      });
}

}  // namespace foldnorm::cuda
