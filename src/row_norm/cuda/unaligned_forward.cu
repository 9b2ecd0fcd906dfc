// The register forward pass for widths that are not whole packs.
//
// Each operand starts at its own place in a pack, so a thread loads the two aligned packs around
// each of its own and shifts. The fold counts columns from the row's start, so that its bits do not
// depend on alignment. The map counts them from the output's first aligned pack, and reads the row
// again from cache. The few columns outside the packs, its *edges*, go one to a thread.
//
// The largest variant is for rows too wide to promise those bits. It folds the map's own packs.
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

// The aligned words around N elements that start `shift` bytes into them.
template <DType P, int N>
struct Around {
  using Shifted = Pack<P, N>;
  using Words = Pack<DType::float32, Shifted::kWords + 4>;
  Words words;

  // `whole_words` is shift / 4, as a constant.
  __device__ __forceinline__ Shifted shifted(int whole_words, int shift) const {
    Shifted pack;
    unrolled<Shifted::kWords>([&](int i) {
      const std::uint32_t* near = words.word + i + whole_words;
      pack.word[i] = kSizeOf<P> == 4 ? near[0] : __funnelshift_r(near[0], near[1], 8 * shift);
    });
    return pack;
  }
};

// A branch for the warp is far cheaper than selecting each word.
template <class Body>
__device__ __forceinline__ void with_whole_words(int shift, Body body) {
  if (shift < 8) {
    shift < 4 ? body(0) : body(1);
  } else {
    shift < 12 ? body(2) : body(3);
  }
}

// Rows that are 8 apart are aligned alike. In a block of 8 warps, those share a warp.
__device__ __forceinline__ unsigned row_in_block() {
  if (blockDim.x >= kWarp) return threadIdx.y;
  const int bits = log2_of(kWarp) - log2_of(static_cast<int>(blockDim.x));
  return (threadIdx.y & ((1 << bits) - 1)) * (blockDim.y >> bits) + (threadIdx.y >> bits);
}

template <class Math, DType D, DType P, int K>
class UnalignedRow {
 public:
  static constexpr int N = kPackElements<D>;
  static constexpr bool kFoldsInStep = K == plan::kInStepPacks;

  __device__ __forceinline__ UnalignedRow(const RowNormForward& args, int packs, int body)
      : args_(args),
        row_(args.rows, body, packs, blockIdx.x, row_in_block()),
        body_(body),
        input_(address(args.input, row_.index, 0, kSizeOf<D>)) {
    if constexpr (kFoldsInStep) head_ = head_of(input_);
  }

  __device__ __forceinline__ RowScale fold(float inverse_width) {
    const auto edge_value = [&](int edge) {
      return load_element<D>(input_, kFoldsInStep ? column_of_edge(edge) : body_ + edge);
    };
    const float first_value = is_edge(first_edge()) ? edge_value(first_edge()) : 0.0F;
    if constexpr (kFoldsInStep) {
      unrolled<K>([&](int k) { x_[k] = Pack<D>::stream(in_step(k)); });
    } else {
      load_shifted<D, 0>(input_, x_);
    }
    row_.template warm_cache<P>(args_.weight);
    row_.template warm_cache<P>(args_.bias);
    TeamFold team_fold(shared_memory(), gridDim.y);

    float x[K * N];
    unrolled<K>([&](int k) { x_[k].unpack(x + k * N); });
    auto own = fold_slice<Math>(row_, x, [&] {
      if constexpr (kFoldsInStep) unpack_again(x_, x);
    });
    if (is_edge(first_edge())) own = merge(own, Math::statistic_of(first_value));
#pragma unroll 1
    for (int edge = first_edge() + edge_step(); is_edge(edge); edge += edge_step())
      own = merge(own, Math::statistic_of(edge_value(edge)));
    return Math::scale(team_fold(own), inverse_width, args_.eps);
  }

  // `usual`: see plan::suits_lean_map().
  __device__ __forceinline__ void map(RowScale scale, bool usual) {
    if (!row_.is_real) return;
    if (first_edge() == 0) Math::save(args_, row_.index, scale);
    output_ = computed_once(address(args_.output, row_.index, 0, kSizeOf<D>));
    head_ = head_of(output_);
#pragma unroll 1
    for (int edge = first_edge(); is_edge(edge); edge += edge_step())
      map_element(column_of_edge(edge), scale);
    row_.forget_columns();
    if (kFoldsInStep || usual) {
      map_usual(scale);
    } else if constexpr (!kFoldsInStep) {
      for_each_batch([&]<int kFirst, int kCount>() { map_any<kFirst, kCount>(scale); });
    }
  }

 private:
  static __device__ __forceinline__ int head_of(const char* row) {
    return computed_once((-misalignment(row) & (kPackBytes - 1)) / kSizeOf<D>);
  }

  static __device__ __forceinline__ int first_edge() {
    return static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  }
  static __device__ __forceinline__ int edge_step() {
    return static_cast<int>(gridDim.y * blockDim.x);
  }
  __device__ __forceinline__ bool is_edge(int edge) const {
    return edge < static_cast<int>(args_.width) - body_;
  }
  __device__ __forceinline__ int column_of_edge(int edge) const {
    return edge < head_ ? edge : edge + body_;
  }

  // As many packs at a time as the registers hold parameters for.
  template <class Body>
  static __device__ __forceinline__ void for_each_batch(Body body) {
    constexpr int kAtOnce = kSizeOf<P> > kSizeOf<D> ? 1 : 2;
    [&]<int... kPart>(std::integer_sequence<int, kPart...>) {
      (body.template operator()<kPart * kAtOnce, std::min(kAtOnce, K - kPart * kAtOnce)>(), ...);
    }(std::make_integer_sequence<int, ceil_div(K, kAtOnce)>{});
  }

  // Pack k of the map, in an input that is aligned like the output.
  __device__ __forceinline__ const char* in_step(int k) const {
    return input_ + (head_ + row_.column_of(k)) * kSizeOf<D>;
  }

  __device__ __forceinline__ const char* from_head(const ConstVector& vector) const {
    return static_cast<const char*>(vector.data) + head_ * kSizeOf<P>;
  }

  // Loads packs [kFirst, kFirst + kCount) of the slice. Those outside it are junk.
  template <DType Q, int kFirst, int kCount>
  __device__ __forceinline__ void load_shifted(const char* start,
                                               Pack<Q, N> (&packs)[kCount]) const {
    const int shift = misalignment(start);
    Around<Q, N> around[kCount];
    unrolled<kCount>([&](int k) {
      around[k] = {Around<Q, N>::Words::load(start - shift +
                                             std::size_t{row_.column_of(kFirst + k)} * kSizeOf<Q>)};
    });
    with_whole_words(shift, [&](int words) {
      unrolled<kCount>([&](int k) { packs[k] = around[k].shifted(words, shift); });
    });
  }

  __device__ __forceinline__ void store(int k, const float* y) const {
    const auto pack = Pack<D>::round(y);
    if (row_.has_pack(k)) pack.store(output_ + (head_ + row_.column_of(k)) * kSizeOf<D>);
  }

  // With one branch around everything, a batch's loads are all in flight together.
  __device__ __forceinline__ void map_usual(RowScale scale) {
    if constexpr (!kFoldsInStep) unrolled<K>([&](int k) { x_[k] = Pack<D>::load(in_step(k)); });
    const int shift = misalignment(from_head(args_.weight));
    with_whole_words(shift, [&](int words) {
      const auto parameter = [&](const ConstVector& vector, int k) {
        const char* aligned = from_head(vector) - shift + row_.column_of(k) * kSizeOf<P>;
        return Around<P, N>{Around<P, N>::Words::load(aligned)}.shifted(words, shift);
      };
      for_each_batch([&]<int kFirst, int kCount>() {
        Pack<P, N> weights[kCount];
        Pack<P, N> biases[kCount];
        unrolled<kCount>([&](int k) {
          weights[k] = parameter(args_.weight, kFirst + k);
          biases[k] =
              Math::kCentered ? parameter(args_.bias, kFirst + k) : Pack<P, N>::filled(kNoBias);
        });
        unrolled<kCount>([&](int k) {
          Pack<D>& x = x_[kFirst + k];
          keep_packed(x);
          float y[N];
          through_epilogue<Math, N>(args_.epilogue, [&](auto epilogue, int j) {
            y[j] = epilogue.output(Math::normalize(x[j], scale), weights[k][j], biases[k][j]);
          });
          store(kFirst + k, y);
        });
      });
    });
  }

  template <int kFirst, int kCount>
  __device__ __forceinline__ void map_any(RowScale scale) const {
    Pack<D> xs[kCount];
    Pack<P, N> weights[kCount];
    Pack<P, N> biases[kCount];
    load_shifted<D, kFirst>(input_ + head_ * kSizeOf<D>, xs);
    const auto load_parameter = [&](const ConstVector& vector, float absent, auto& packs) {
      if (vector.data != nullptr) return load_shifted<P, kFirst>(from_head(vector), packs);
      unrolled<kCount>([&](int k) { packs[k] = Pack<P, N>::filled(absent); });
    };
    load_parameter(args_.weight, kNoWeight, weights);
    load_parameter(args_.bias, kNoBias, biases);
    const float offset = offset_of_weight(args_);
    unrolled<kCount>([&](int k) {
      float y[N];
      through_epilogue<Math, N>(args_.epilogue, [&](auto epilogue, int j) {
        y[j] =
            epilogue.output(Math::normalize(xs[k][j], scale), weights[k][j] + offset, biases[k][j]);
      });
      store(kFirst + k, y);
    });
  }

  __device__ __forceinline__ void map_element(int column, RowScale scale) const {
    const void* weight = args_.weight.data;
    const void* bias = args_.bias.data;
    const float x = load_element<D>(input_, column);
    const float gain = weight != nullptr ? load_element<P>(weight, column) : kNoWeight;
    const float shift = bias != nullptr ? load_element<P>(bias, column) : kNoBias;
    Math::Epilogue::with_formula(args_.epilogue, [&](auto epilogue) {
      store_element<D>(
          output_, column,
          epilogue.output(Math::normalize(x, scale), gain + offset_of_weight(args_), shift));
    });
  }

  const RowNormForward& args_;
  RegisterRow<D, K> row_;
  int body_;
  const char* input_;
  char* output_ = nullptr;
  int head_ = 0;  // elements before the output's first aligned pack
  Pack<D> x_[K];
};

template <class Math, DType D, DType P, int kIndex>
__global__ void __launch_bounds__(plan::kUnalignedForward[kIndex].max_threads,
                                  plan::kUnalignedForward[kIndex].blocks)
    unaligned_forward(const __grid_constant__ RowNormForward args, int packs, int body,
                      float inverse_width, bool usual) {
  constexpr plan::Variant kVariant = plan::kUnalignedForward[kIndex];
  await_previous_kernel();
  UnalignedRow<Math, D, P, kVariant.holds> row(args, packs, body);
  row.map(row.fold(inverse_width), usual);
}

}  // namespace

void launch_unaligned(const RowNormForward& args, const plan::RowPass& pass,
                      const Context& context) {
  with_affine_variant<plan::kUnalignedForward.size()>(
      args, pass, [&](auto math, auto data, auto parameters, auto index) {
        launch<unaligned_forward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                                 decltype(index)::value>>(
            register_launch(pass), context, args, pass.geometry.packs,
            static_cast<int>(plan::unaligned_body(args.width, pass.pack)), inverse_of(args.width),
            plan::suits_lean_map(args));
      });
}

}  // namespace foldnorm::cuda
