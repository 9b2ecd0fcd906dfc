// The register forward kernel for a float32 residual beside 16-bit input. A thread takes the
// columns of the residual's packs, and so half packs of the input: two packs of the sum side by
// side would each write half of every sector.
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

constexpr plan::Variant kVariant = plan::kWideningForward[0];

template <class Math, DType D, DType P>
__global__ void __launch_bounds__(kVariant.max_threads, kVariant.blocks)
    widening_forward(const __grid_constant__ RowNormForward args, int packs, float inverse_width) {
  constexpr DType kWide = DType::float32;
  constexpr int K = kVariant.holds;
  constexpr int N = kPackElements<kWide>;
  const RegisterRow<kWide, K> row(args.rows, args.width, packs, blockIdx.x);
  await_previous_kernel();
  Pack<kWide> residual[K];
  row.load(args.residual, residual);
  Pack<D, N> input[K];
  const char* from = address(args.input, row.index, 0, kSizeOf<D>);
  unrolled<K>([&](int k) { input[k] = Pack<D, N>::load(from + row.column_of(k) * kSizeOf<D>); });
  const RegisterParameter<P, kWide, K, false> weight(row, args.weight);
  const RegisterParameter<P, kWide, K, false> bias(row, args.bias);
  TeamFold fold(shared_memory(), gridDim.y);

  float x[K * N];
  row.store(args.sum, [&](int k) {
    unrolled<N>([&](int j) {
      x[k * N + j] = row.has_pack(k) ? Math::Prologue::total(input[k][j], residual[k][j]) : 0;
    });
    return Pack<kWide>::round(x + k * N);
  });
  const RowScale scale = Math::scale(fold(fold_slice<Math>(row, x)), inverse_width, args.eps);

  const float offset = offset_of_weight(args);
  char* to = address(args.output, row.index, 0, kSizeOf<D>);
  unrolled<K>([&](int k) {
    const auto weights = weight.or_else(k, kNoWeight);
    const auto biases = bias.or_else(k, kNoBias);
    float y[N];
    through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
      y[j] = epilogue.output(Math::normalize(x[k * N + j], scale), weights[j] + offset, biases[j]);
    });
    if (row.is_real && row.has_pack(k))
      Pack<D, N>::round(y).store(to + row.column_of(k) * kSizeOf<D>);
  });
  if (row.first == 0 && row.is_real) Math::save(args, row.index, scale);
}

}  // namespace

void launch_widening(const RowNormForward& args, const plan::RowPass& pass,
                     const Context& context) {
  with_affine_variant<1>(args, pass, [&](auto math, auto data, auto parameters, auto /*index*/) {
    if constexpr (decltype(data)::value != DType::float32) {
      launch<widening_forward<decltype(math), decltype(data)::value, decltype(parameters)::value>>(
          register_launch(pass), context, args, pass.geometry.packs, inverse_of(args.width));
    }
  });
}

}  // namespace foldnorm::cuda
