#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

template <class Math, int kIndex, bool kScalar>
constexpr plan::Variant kVariantOf = kRegisterVariant<plan::forward_kernels, Math, kIndex, kScalar>;

template <class Prologue, DType D, int K, int kLanes, int N>
__device__ __forceinline__ void add_residual(const RowNormForward& args,
                                             const RegisterRow<D, K, kLanes>& row,
                                             Pack<D, N> (&input)[K]) {
  Pack<D, N> residual[K];
  row.load(args.residual, residual);
  row.store(args.sum, [&](int k) {
    float sum[N];
    input[k].for_each(0,
                      [&](int j, float value) { sum[j] = Prologue::total(value, residual[k][j]); });
    input[k] = Pack<D, N>::round(sum);
    return input[k];
  });
}

// What leaves room for the variant's blocks. The largest needs a few more to hold float32
// parameters beside a 16-bit row, and below sm_90.
template <DType D, DType P>
constexpr int registers_for(plan::Variant variant) {
#if __CUDA_ARCH__ >= 900
  const bool tight = kSizeOf<P> > kSizeOf<D>;
#else
  const bool tight = kSizeOf<D> == 2;
#endif
  const int even_share = 65536 / (variant.max_threads * variant.blocks);
  return std::min(even_share + (tight && variant.holds == 4 && variant.blocks > 1 ? 8 : 0), 255);
}

template <class Math, DType D, DType P, int kIndex, bool kScalar>
__global__ void __maxnreg__((registers_for<D, P>(kVariantOf<Math, kIndex, kScalar>)))
    register_forward(const __grid_constant__ RowNormForward args, int packs, float inverse_width,
                     bool usual) {
  constexpr plan::Variant kVariant = kVariantOf<Math, kIndex, kScalar>;
  constexpr int K = kVariant.holds;
  constexpr int kLanes = kScalar ? plan::scalar_lanes(kVariant) : 0;
  constexpr int N = RegisterRow<D, K, kLanes>::N;
  const RegisterRow<D, K, kLanes> row(args.rows, args.width, packs, blockIdx.x);
  await_previous_kernel();
  Pack<D, N> input[K];
  row.load(args.input, input);
  if (args.residual.data != nullptr) [[unlikely]]
    add_residual<typename Math::Prologue>(args, row, input);
  const RegisterParameter<P, D, K, kVariant.preloads, kLanes> weight(row, args.weight);
  const RegisterParameter<P, D, K, kVariant.preloads, kLanes> bias(row, args.bias);
  TeamFold fold(shared_memory(), gridDim.y);

  float x[K * N];
  unrolled<K>([&](int k) { input[k].unpack(x + k * N); });
  const RowScale scale =
      Math::scale(fold(fold_slice<Math>(row, x)), inverse_width, args.eps, args.epilogue);
  if constexpr (kSizeOf<P> > kSizeOf<D> && !kVariant.preloads && N > 1) unpack_again(input, x);

  const auto map = [&](auto finish) {
    row.store(args.output, [&](int k) {
      float y[N];
      unrolled<N>([&](int j) { y[j] = Math::normalize(x[k * N + j], scale); });
      finish(k, y);
      return Pack<D, N>::round(y);
    });
  };
  if (!Math::Epilogue::kIsFused && usual) {  // a tenth fewer instructions
    map([&](int k, float* y) {
      const auto weights = weight[k];
      const auto biases = Math::kCentered ? bias[k] : decltype(weights)::filled(kNoBias);
      through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
        y[j] = epilogue.output(y[j], weights[j], biases[j]);
      });
    });
  } else {
    const float offset = offset_of_weight(args);
    map([&](int k, float* y) {
      const auto weights = weight.or_else(k, kNoWeight);
      const auto biases = bias.or_else(k, kNoBias);
      through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
        y[j] = epilogue.output(y[j], weights[j] + offset, biases[j]);
      });
    });
  }
  if (row.first == 0 && row.is_real) Math::save(args, row.index, scale);
}

}  // namespace

void launch_register(const RowNormForward& args, const plan::RowPass& pass,
                     const Context& context) {
  with_packs_or_scalars<plan::forward_kernels>(
      args, pass, [&](auto math, auto data, auto parameters, auto index, auto scalar) {
        launch<register_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                                decltype(index)::value, decltype(scalar)::value>>(
            register_launch(pass), context, args, pass.geometry.packs,
            inverse_width_for(args.epilogue, args.width), has_usual_parameters(args));
      });
}

}  // namespace foldnorm::cuda
