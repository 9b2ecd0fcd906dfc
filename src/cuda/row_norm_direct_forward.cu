#include "cuda/direct_rows.cuh"
#include "cuda/row_norm_kernels.h"

namespace foldnorm::cuda {
namespace {

template <class Math, DType D, DType P, int kIndex>
__global__ void __launch_bounds__(plan::kDirectForward[kIndex].max_threads,
                                  plan::kDirectForward[kIndex].blocks)
    direct_forward(const __grid_constant__ RowNormForward args, int packs, float inverse_width) {
  constexpr plan::Variant kVariant = plan::kDirectForward[kIndex];
  constexpr int K = kVariant.holds;
  constexpr int N = kPackElements<D>;
  const DirectRow<D, K> row(args.rows, args.width, packs, blockIdx.x);
  Pack<D> input[K];
  row.load(args.input, input);
  if (args.residual.data != nullptr) {
    Pack<D> residual[K];
    row.load(args.residual, residual);
    row.store(args.sum, [&](int k) {
      float sum[N];
#pragma unroll
      for (int j = 0; j < N; ++j) sum[j] = input[k][j] + residual[k][j];
      input[k] = Pack<D>::round(sum);
      return input[k];
    });
  }
  const DirectParameter<P, D, K, kVariant.preloads> weight(row, args.weight, kNoWeight);
  const DirectParameter<P, D, K, kVariant.preloads> bias(row, args.bias, kNoBias);
  TeamFold fold(shared_memory(), gridDim.y);

  float x[K * N];
  unrolled<K>([&](int k) { input[k].unpack(x + k * N); });
  const RowScale scale = Math::scale(fold(fold_slice<Math>(row, x)), inverse_width, args.eps);

  if constexpr (kSizeOf<P> > kSizeOf<D> && !kVariant.preloads) {
    // Wide parameters need the registers, so the row waits for the fold in its packed form.
    unrolled<K>([&](int k) {
      for (std::uint32_t& word : input[k].word) word = computed_once(word);
      input[k].unpack(x + k * N);
    });
  }
  const float offset = offset_of_weight(args);
  row.store(args.output, [&](int k) {
    const auto weights = weight[k];
    const auto biases = bias[k];
    float y[N];
#pragma unroll
    for (int j = 0; j < N; ++j)
      y[j] = multiply_add(Math::normalize(x[k * N + j], scale), weights[j] + offset, biases[j]);
    return Pack<D>::round(y);
  });
  if (row.first == 0 && row.is_real) Math::save(args, row.index, scale);
}

}  // namespace

void launch_direct(const RowNormForward& args, const plan::RowPass& pass, const Context& context) {
  const ConstVector& parameter = args.weight.data != nullptr ? args.weight : args.bias;
  const bool float_parameters = parameter.data != nullptr && parameter.dtype == DType::float32;
  with_norm(args.norm, [&](auto math) {
    with_direct_dtypes(args.input.dtype, float_parameters, [&](auto data, auto parameters) {
      with_index<plan::kDirectForward.size()>(pass.variant, [&](auto index) {
        launch<direct_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                              decltype(index)::value>>(direct_launch(pass), context, args,
                                                       pass.geometry.packs, inverse_of(args.width));
      });
    });
  });
}

}  // namespace foldnorm::cuda
