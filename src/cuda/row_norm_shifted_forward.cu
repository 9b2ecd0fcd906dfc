// The direct forward pass for widths that are not whole packs, a warp or more to a row.
//
// Each operand starts at its own place in a pack, so a thread loads the two aligned packs around
// each of its own and shifts. The fold counts columns from the row's start, so that its bits do not
// depend on alignment. The map counts them from the output's first aligned pack, and reads the row
// again from cache. The few columns outside the packs go one to a thread.
#include "cuda/direct_rows.cuh"
#include "cuda/row_norm_kernels.h"

namespace foldnorm::cuda {
namespace {

// Loads packs [kFirst, kFirst + kCount) of a thread's slice of the row at `start`, whose alignment
// is the same for the whole warp. Packs outside the slice are junk.
template <DType P, int kFirst, int kCount, DType D, int K>
__device__ __forceinline__ void load_shifted(const DirectRow<D, K>& row, const char* start,
                                             Pack<P, kPackElements<D>> (&packs)[kCount]) {
  constexpr int kWords = Pack<P, kPackElements<D>>::kWords;
  using Around = Pack<DType::float32, kWords + 4>;
  const int shift = misalignment(start);
  Around around[kCount];
  unrolled<kCount>([&](int k) {
    around[k] = Around::load(start - shift + std::size_t{row.column_of(kFirst + k)} * kSizeOf<P>);
  });
  const auto shift_by = [&](int words) {
    unrolled<kCount * kWords>([&](int i) {
      const std::uint32_t* near = around[i / kWords].word + i % kWords + words;
      packs[i / kWords].word[i % kWords] = __funnelshift_r(near[0], near[1], 8 * shift);
    });
  };
  // A branch for the warp is far cheaper than selecting each word.
  if (shift < 8) {
    shift < 4 ? shift_by(0) : shift_by(1);
  } else {
    shift < 12 ? shift_by(2) : shift_by(3);
  }
}

template <class Math, DType D, DType P, int kIndex>
__global__ void __launch_bounds__(plan::kShiftedForward[kIndex].max_threads,
                                  plan::kShiftedForward[kIndex].blocks)
    shifted_forward(const __grid_constant__ RowNormForward args, int packs, int body,
                    float inverse_width) {
  constexpr plan::Variant kVariant = plan::kShiftedForward[kIndex];
  constexpr int K = kVariant.holds;
  constexpr int N = kPackElements<D>;
  const DirectRow<D, K> row(args.rows, body, packs, blockIdx.x);
  const char* input = address(args.input, row.index, 0, kSizeOf<D>);
  const int edge = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  const bool has_edge = edge < static_cast<int>(args.width) - body;

  const float edge_value = has_edge ? load_element<D>(input, body + edge) : 0.0F;
  Pack<D> folded[K];
  load_shifted<D, 0>(row, input, folded);
  row.template warm_cache<P>(args.weight);
  row.template warm_cache<P>(args.bias);
  TeamFold fold(shared_memory(), gridDim.y);
  float x[K * N];
  unrolled<K>([&](int k) { folded[k].unpack(x + k * N); });
  auto own = fold_slice<Math>(row, x);
  if (has_edge) own = merge(own, Math::statistic_of(edge_value));
  const RowScale scale = Math::scale(fold(own), inverse_width, args.eps);
  if (!row.is_real) return;
  if (edge == 0) Math::save(args, row.index, scale);

  char* output = address(args.output, row.index, 0, kSizeOf<D>);
  const int head = (-misalignment(output) & (kPackBytes - 1)) / kSizeOf<D>;
  const auto* weight = static_cast<const char*>(args.weight.data);
  const auto* bias = static_cast<const char*>(args.bias.data);
  if (has_edge) {
    const int column = edge < head ? edge : edge + body;
    const float gain =
        weight != nullptr ? load_element<P>(weight, column) + args.weight_offset : kNoWeight;
    const float shift = bias != nullptr ? load_element<P>(bias, column) : kNoBias;
    store_element<D>(
        output, column,
        multiply_add(Math::normalize(load_element<D>(input, column), scale), gain, shift));
  }

  // As many packs at a time as the registers hold.
  const auto map = [&]<int kFirst, int kCount>() {
    Pack<D> xs[kCount];
    Pack<P, N> weights[kCount];
    Pack<P, N> biases[kCount];
    load_shifted<D, kFirst>(row, input + head * kSizeOf<D>, xs);
    float y[kCount * N];
    const auto for_all = [&](auto step) {
      unrolled<kCount * N>([&](int i) { y[i] = step(y[i], i / N, i % N); });
    };
    for_all([&](float /*none*/, int k, int j) { return Math::normalize(xs[k][j], scale); });
    unrolled<kCount>([&](int k) { weights[k] = Pack<P, N>::filled(kNoWeight); });
    if (weight != nullptr) load_shifted<P, kFirst>(row, weight + head * kSizeOf<P>, weights);
    const float offset = offset_of_weight(args);
    if (bias != nullptr) {
      load_shifted<P, kFirst>(row, bias + head * kSizeOf<P>, biases);
      for_all([&](float z, int k, int j) {
        return multiply_add(z, weights[k][j] + offset, biases[k][j]);
      });
    } else {
      for_all([&](float z, int k, int j) { return z * (weights[k][j] + offset); });
    }
    char* to = output + (head + row.first) * kSizeOf<D>;
    unrolled<kCount>([&](int k) {
      const auto pack = Pack<D>::round(y + k * N);
      if (row.has_pack(kFirst + k)) pack.store(to + (kFirst + k) * kWarp * kPackBytes);
    });
  };
  constexpr int kAtOnce = kSizeOf<P> > kSizeOf<D> ? 1 : 2;
  [&]<int... kPart>(std::integer_sequence<int, kPart...>) {
    (map.template operator()<kPart * kAtOnce, std::min(kAtOnce, K - kPart * kAtOnce)>(), ...);
  }(std::make_integer_sequence<int, ceil_div(K, kAtOnce)>{});
}

}  // namespace

void launch_shifted(const RowNormForward& args, const plan::RowPass& pass, const Context& context) {
  with_direct_kernel<plan::kShiftedForward.size()>(
      args, pass, [&](auto math, auto data, auto parameters, auto index) {
        launch<shifted_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                               decltype(index)::value>>(
            direct_launch(pass), context, args, pass.geometry.packs,
            static_cast<int>(plan::shifted_body(args.width, pass.pack)), inverse_of(args.width));
      });
}

}  // namespace foldnorm::cuda
