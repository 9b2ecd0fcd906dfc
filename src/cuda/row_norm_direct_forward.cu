#include "cuda/direct_rows.cuh"
#include "cuda/row_norm_kernels.h"

namespace foldnorm::cuda {
namespace {

template <DType D, int K>
__device__ __forceinline__ void add_residual(const RowNormForward& args, const DirectRow<D, K>& row,
                                             Pack<D> (&input)[K]) {
  // Four packs at a time, which is what the registers hold beside the row.
  constexpr int kAtOnce = K < 4 ? K : 4;
  const char* residual = row.start(args.residual);
  unrolled<K / kAtOnce>([&](int part) {
    Pack<D> added[kAtOnce];
    unrolled<kAtOnce>([&](int k) { added[k] = row.load(residual, part * kAtOnce + k); });
    unrolled<kAtOnce>([&](int k) {
      Pack<D>& own = input[part * kAtOnce + k];
      float sum[kPackElements<D>];
      own.for_each(0, [&](int j, float value) { sum[j] = value + added[k][j]; });
      own = Pack<D>::round(sum);
    });
  });
  row.store(args.sum, [&](int k) { return input[k]; });
}

template <class Math, DType D, DType P, int kIndex>
__global__ void __launch_bounds__(plan::kDirectForward[kIndex].max_threads,
                                  plan::kDirectForward[kIndex].blocks)
    direct_forward(const __grid_constant__ RowNormForward args, int packs, float inverse_width,
                   bool usual) {
  constexpr plan::Variant kVariant = plan::kDirectForward[kIndex];
  constexpr int K = kVariant.holds;
  constexpr int N = kPackElements<D>;
  const DirectRow<D, K> row(args.rows, args.width, packs, blockIdx.x);
  Pack<D> input[K];
  row.load(args.input, input);
  if (args.residual.data != nullptr) [[unlikely]]
    add_residual(args, row, input);
  const DirectParameter<P, D, K, kVariant.preloads> weight(row, args.weight);
  const DirectParameter<P, D, K, kVariant.preloads> bias(row, args.bias);
  TeamFold fold(shared_memory(), gridDim.y);

  float x[K * N];
  unrolled<K>([&](int k) { input[k].unpack(x + k * N); });
  // Where registers are short, the row stays packed and is unpacked anew for each pass.
  const auto unpack_again_if = [&](bool needed) {
    if (!needed || kSizeOf<D> == 4) return;
    unrolled<K>([&](int k) {
      for (std::uint32_t& word : input[k].word) word = computed_once(word);
      input[k].unpack(x + k * N);
    });
  };
  const auto own = fold_slice<Math>(row, x, [&] { unpack_again_if(K > 4); });
  const RowScale scale = Math::scale(fold(own), inverse_width, args.eps);
  unpack_again_if(K > 4 || (kSizeOf<P> > kSizeOf<D> && !kVariant.preloads));

  const auto map = [&](auto affine) {
    row.store(args.output, [&](int k) {
      float y[N];
      unrolled<N>([&](int j) { y[j] = Math::normalize(x[k * N + j], scale); });
      affine(k, y);
      return Pack<D>::round(y);
    });
  };
  if (usual) [[likely]] {
    map([&](int k, float* y) {
      const auto weights = weight[k];
      const auto biases = Math::kCentered ? bias[k] : decltype(weights)::filled(kNoBias);
      unrolled<N>([&](int j) { y[j] = multiply_add(y[j], weights[j], biases[j]); });
    });
  } else {
    const float offset = offset_of_weight(args);
    map([&](int k, float* y) {
      const auto weights = weight.or_else(k, kNoWeight);
      const auto biases = bias.or_else(k, kNoBias);
      unrolled<N>([&](int j) { y[j] = multiply_add(y[j], weights[j] + offset, biases[j]); });
    });
  }
  if (row.first == 0 && row.is_real) Math::save(args, row.index, scale);
}

}  // namespace

void launch_direct(const RowNormForward& args, const plan::RowPass& pass, const Context& context) {
  // What a module has by default takes a tenth fewer instructions than the general form.
  const bool usual = args.weight.data != nullptr && args.weight_offset == 0 &&
                     (args.bias.data != nullptr) == (args.norm == Norm::layer);
  with_direct_kernel<plan::kDirectForward.size()>(
      args, pass, [&](auto math, auto data, auto parameters, auto index) {
        launch<direct_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                              decltype(index)::value>>(
            direct_launch(pass), context, args, pass.geometry.packs, inverse_of(args.width), usual);
      });
}

}  // namespace foldnorm::cuda
