// The backward pass for problems that L2 holds. Parameter gradients need no fold of a row, so
// blocks of their own sum them straight down the columns, beside the rows' blocks.
#include "common/cuda/segments.cuh"
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/register_rows.cuh"

namespace foldnorm::cuda {
namespace {

template <class Math, DType D, DType P, int K, int kLanes>
__device__ __forceinline__ void input_gradient(const RowNormBackward& args, int packs,
                                               float inverse_width, unsigned row_block,
                                               bool has_partials) {
  constexpr int N = RegisterRow<D, K, kLanes>::N;
  const RegisterRow<D, K, kLanes> row(args.rows, args.width, packs, row_block);
  await_previous_kernel();
  if (has_partials) let_next_kernel_start();
  Pack<D, N> input[K];
  Pack<D, N> grad_output[K];
  row.load(args.input, input);
  row.load(args.grad_output, grad_output);
  const RegisterParameter<P, D, K, true, kLanes> weight(row, args.weight);
  const RegisterParameter<P, D, K, true, kLanes> bias(row, args.bias);
  const RowScale scale = Math::saved(args, row.index);
  TeamFold fold(shared_memory(), gridDim.y);

  float z[K * N];
  float g[K * N];
  const float offset = offset_of_weight(args);
  unrolled<K>([&](int k) {
    const auto weights = weight.or_else(k, kNoWeight);
    const auto biases = bias.or_else(k, kNoBias);
    through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
      const int i = k * N + j;
      z[i] = Math::normalize(input[k][j], scale);
      const float grad = grad_output[k][j];
      const float gain = weights[j] + offset;
      g[i] = Affine::z_gradient(epilogue.affine_gradient(grad, z[i], gain, biases[j]), gain);
    });
  });
  Pack<D, N> grad_sum[K];
  if (args.grad_sum.data != nullptr) row.load(args.grad_sum, grad_sum);
  const auto sums = fold(fold_gradient<Math>(row, z, g));
  const float pull = Math::pull(inverse_width, scale.rstd, args.epilogue);

  row.store(args.grad_input, [&](int k) {
    float grad[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      grad[j] = Math::input_gradient(z[k * N + j], g[k * N + j], sums, pull, scale.rstd);
    }
    if (args.grad_sum.data != nullptr) {
#pragma unroll
      for (int j = 0; j < N; ++j) grad[j] = Math::Prologue::total_gradient(grad[j], grad_sum[k][j]);
    }
    return Pack<D, N>::round(grad);
  });
}

// A thread's columns of one row: a pack, or two single elements that are a warp apart.
template <DType D, bool kScalar>
struct Columns {
  static constexpr int N = kScalar ? plan::kScalarColumns : kPackElements<D>;
  Pack<D, kScalar ? 1 : N> packs[kScalar ? N : 1];

  static __device__ __forceinline__ Columns load(const ConstRows& rows, int row, int column,
                                                 int width) {
    Columns own = {};
    if constexpr (kScalar) {
      // They cannot pay for address(). The plan sees to it that this is enough.
      const int index = row * static_cast<int>(rows.stride) + column;
      const char* first = static_cast<const char*>(rows.data) + std::int64_t{index} * kSizeOf<D>;
      unrolled<N>([&](int j) {
        if (j == 0 || column + j * kWarp < width)
          own.packs[j] = Pack<D, 1>::load(first + j * kWarp * kSizeOf<D>);
      });
    } else {
      own.packs[0] = Pack<D>::stream(address(rows, row, column, kSizeOf<D>));
    }
    return own;
  }

  __device__ __forceinline__ float operator[](int j) const {
    return kScalar ? packs[kScalar ? j : 0][0] : packs[0][j];
  }
};

// The block takes `lanes` threads' columns of some rows, and its threads share out those rows.
template <class Math, DType D, bool kScalar>
__device__ __forceinline__ void sum_columns(const RowNormBackward& args,
                                            const plan::ColumnBlocks& blocks, unsigned block,
                                            float* partials) {
  using Own = Columns<D, kScalar>;
  constexpr int N = Own::N;
  constexpr int kRowsInFlight = kScalar ? 5 : 4;  // as registers allow
  const auto width = static_cast<int>(args.width);
  const int lanes = kScalar ? kWarp : blocks.lanes;
  const int threads = static_cast<int>(blockDim.x * blockDim.y);
  const int thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const int lane_bits = log2_of(lanes);
  const int lane = thread & (lanes - 1);
  const int row_block = block / blocks.by_across;
  const int row_step = (threads >> lane_bits) * blocks.down;
  const int tile_first = (block - row_block * blocks.across) * lanes * N;
  const int column = tile_first + lane * (kScalar ? 1 : N);
  const bool for_weight = args.grad_weight.data != nullptr;
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  if (row_block >= blocks.down) return;

  float sums[2 * N] = {};  // the weight's, then the bias's
  const int rows = column < args.width ? static_cast<int>(args.rows) : 0;
  constexpr bool kIsFused = Math::Epilogue::kIsFused;
  float gain[N] = {};
  float bias[N] = {};
  if constexpr (kIsFused) {
    unrolled<N>([&](int j) {
      const int own = min(column + j * (kScalar ? kWarp : 1), width - 1);
      gain[j] = Gpu::read(args.weight, own, kNoWeight) + offset_of_weight(args);
      bias[j] = Gpu::read(args.bias, own, kNoBias);
    });
  }
#pragma unroll 1
  for (int first = (row_block * threads + thread) >> lane_bits; first < rows;
       first += kRowsInFlight * row_step) {
    Own input[kRowsInFlight];
    Own grad[kRowsInFlight];
    RowScale scale[kRowsInFlight];
    // A load of the last row again is cheaper than a branch.
    const auto row = [&](int r) { return min(first + r * row_step, rows - 1); };
    unrolled<kRowsInFlight>(
        [&](int r) { grad[r] = Own::load(args.grad_output, row(r), column, width); });
    if (for_weight || kIsFused) {
      unrolled<kRowsInFlight>([&](int r) {
        input[r] = Own::load(args.input, row(r), column, width);
        scale[r] = Math::saved(args, row(r));
      });
    }
    unrolled<kRowsInFlight>([&](int r) {
      if (first + r * row_step >= rows) return;
      through_epilogue<Math, N>(args.epilogue, [&](auto epilogue, int j) {
        const auto z = [&] { return Math::normalize(input[r][j], scale[r]); };
        const auto own = [&] {
          return epilogue.affine_gradient(grad[r][j], kIsFused ? z() : 0, gain[j], bias[j]);
        };
        if (for_weight) sums[j] = Affine::add_weight_gradient(own(), z(), sums[j]);
        sums[N + j] += own();
      });
    });
  }

#pragma unroll 1
  for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  const int columns = lanes * N;
  // A layer is the threads that now hold one sum of each column.
  const int layer_bits = max(lane_bits, log2_of(kWarp));
  auto* by_layer = reinterpret_cast<float*>(shared_memory());  // [layer][parameter][column]
  if (thread % kWarp < lanes) {
    float* own = by_layer + (thread >> layer_bits) * 2 * columns + (column - tile_first);
    if constexpr (kScalar) {
      unrolled<2 * N>([&](int j) { own[j * kWarp] = sums[j]; });
    } else {
      Pack<DType::float32, N>::round(sums).store(own);
      Pack<DType::float32, N>::round(sums + N).store(own + columns);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 4 * thread; i < 2 * columns; i += 4 * threads) {
    Vector to = i < columns ? args.grad_weight : args.grad_bias;
    const int at = tile_first + (i & (columns - 1));
    if (to.data == nullptr || at >= args.width) continue;
    if (partials != nullptr) {
      const int parameter = i >= columns && for_weight ? 1 : 0;
      to = {partials + (parameter * blocks.down + row_block) * plan::partial_pitch(args.width),
            DType::float32};
    }
    store_four(to, at, sum_layers(by_layer + i, threads >> layer_bits, 2 * columns).value,
               kScalar ? width - at : 4);
  }
}

// The column blocks come first in the grid, since they take longest.
template <class Math, DType D, DType P, int K, int kLanes, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    register_backward(const __grid_constant__ RowNormBackward args, int packs, float inverse_width,
                      int column_clusters, const __grid_constant__ plan::ColumnBlocks blocks,
                      float* partials) {
  if (blockIdx.x < column_clusters) {
    sum_columns<Math, D, kLanes != 0>(args, blocks, blockIdx.x * gridDim.y + blockIdx.y, partials);
  } else {
    input_gradient<Math, D, P, K, kLanes>(args, packs, inverse_width, blockIdx.x - column_clusters,
                                          partials != nullptr);
  }
}

}  // namespace

void launch_register(const RowNormBackward& args, const plan::RowPass& pass,
                     const plan::ColumnBlocks& blocks, float* partial_gradients,
                     const Context& context) {
  with_packs_or_scalars<plan::backward_kernels>(
      args, pass, [&](auto math, auto data, auto parameters, auto index, auto scalar) {
        constexpr bool kScalar = decltype(scalar)::value;
        constexpr plan::Variant kVariant = kRegisterVariant<plan::backward_kernels, decltype(math),
                                                            decltype(index)::value, kScalar>;
        launch<register_backward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                                 kVariant.holds, kScalar ? plan::scalar_lanes(kVariant) : 0,
                                 kVariant.max_threads>>(
            register_launch(pass, blocks.count), context, args, pass.geometry.packs,
            inverse_width_for(args.epilogue, args.width), blocks.count / pass.geometry.pieces,
            blocks, partial_gradients);
      });
}

}  // namespace foldnorm::cuda
