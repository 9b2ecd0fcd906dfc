// The backward pass in one launch, for problems that L2 holds. Parameter gradients need no fold of
// a row, so blocks of their own sum them straight down the columns, beside the rows' blocks.
#include "cuda/direct_rows.cuh"
#include "cuda/row_norm_kernels.h"

namespace foldnorm::cuda {
namespace {

template <class Math, DType D, DType P, int K>
__device__ __forceinline__ void input_gradient(const RowNormBackward& args, int packs,
                                               float inverse_width, unsigned row_block) {
  constexpr int N = kPackElements<D>;
  const DirectRow<D, K> row(args.rows, args.width, packs, row_block);
  Pack<D> input[K];
  Pack<D> grad_output[K];
  row.load(args.input, input);
  row.load(args.grad_output, grad_output);
  const DirectParameter<P, D, K, true> weight(row, args.weight);
  const RowScale scale = Math::saved(args, row.index);
  TeamFold fold(shared_memory(), gridDim.y);

  float z[K * N];
  float g[K * N];
  const float offset = offset_of_weight(args);
  unrolled<K>([&](int k) {
    const auto weights = weight.or_else(k, kNoWeight);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      z[k * N + j] = Math::normalize(input[k][j], scale);
      g[k * N + j] = grad_output[k][j] * (weights[j] + offset);
    }
  });
  Pack<D> grad_sum[K];
  if (args.grad_sum.data != nullptr) row.load(args.grad_sum, grad_sum);
  const auto sums = fold(fold_gradient<Math>(row, z, g));

  row.store(args.grad_input, [&](int k) {
    float grad[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      grad[j] = Math::input_gradient(z[k * N + j], g[k * N + j], sums, inverse_width, scale.rstd);
    }
    if (args.grad_sum.data != nullptr) {
#pragma unroll
      for (int j = 0; j < N; ++j) grad[j] += grad_sum[k][j];
    }
    return Pack<D>::round(grad);
  });
}

// The block takes `lanes` packs of every row, and its threads share out the rows.
template <class Math, DType D>
__device__ __forceinline__ void parameter_gradients(const RowNormBackward& args, int lanes,
                                                    unsigned tile) {
  constexpr int N = kPackElements<D>;
  constexpr int kRowsInFlight = 4;
  const int threads = static_cast<int>(blockDim.x * blockDim.y);
  const int thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const int lane_bits = log2_of(lanes);
  const int lane = thread & (lanes - 1);
  const int row_step = threads >> lane_bits;
  const std::int64_t tile_first = std::int64_t{tile} * lanes * N;
  const std::int64_t column = tile_first + lane * N;
  const bool for_weight = args.grad_weight.data != nullptr;

  float sums[2 * N] = {};  // the weight's, then the bias's
  const std::int64_t rows = column < args.width ? args.rows : 0;
  for (std::int64_t first = thread >> lane_bits; first < rows; first += kRowsInFlight * row_step) {
    Pack<D> input[kRowsInFlight];
    Pack<D> grad[kRowsInFlight];
    RowScale scale[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      const std::int64_t row = first + r * row_step;
      if (row >= rows) continue;
      grad[r] = Pack<D>::stream(address(args.grad_output, row, column, kSizeOf<D>));
      if (!for_weight) continue;
      input[r] = Pack<D>::stream(address(args.input, row, column, kSizeOf<D>));
      scale[r] = Math::saved(args, row);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * row_step >= rows) continue;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (for_weight)
          sums[j] = multiply_add(grad[r][j], Math::normalize(input[r][j], scale[r]), sums[j]);
        sums[N + j] += grad[r][j];
      }
    }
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
    float* own = by_layer + (thread >> layer_bits) * 2 * columns + lane * N;
    Pack<DType::float32, N>::round(sums).store(own);
    Pack<DType::float32, N>::round(sums + N).store(own + columns);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 4 * thread; i < 2 * columns; i += 4 * threads) {
    const Vector& to = i < columns ? args.grad_weight : args.grad_bias;
    const std::int64_t at = tile_first + (i & (columns - 1));
    if (to.data == nullptr || at >= args.width) continue;
    store_four(to, at, sum_layers(by_layer + i, threads >> layer_bits, 2 * columns).value, 4);
  }
}

// The column blocks come first in the grid, since they take longest.
template <class Math, DType D, DType P, int K, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    direct_backward(const __grid_constant__ RowNormBackward args, int packs, float inverse_width,
                    int column_clusters, int column_lanes) {
  if (blockIdx.x < column_clusters) {
    parameter_gradients<Math, D>(args, column_lanes, blockIdx.x * gridDim.y + blockIdx.y);
  } else {
    input_gradient<Math, D, P, K>(args, packs, inverse_width, blockIdx.x - column_clusters);
  }
}

}  // namespace

void launch_direct(const RowNormBackward& args, const plan::RowPass& pass,
                   plan::ColumnBlocks column_blocks, const Context& context) {
  with_direct_kernel<plan::kDirectBackward.size()>(
      args, pass, [&](auto math, auto data, auto parameters, auto index) {
        constexpr plan::Variant kVariant = plan::kDirectBackward[decltype(index)::value];
        launch<direct_backward<decltype(math), decltype(data)::value, decltype(parameters)::value,
                               kVariant.holds, kVariant.max_threads>>(
            direct_launch(pass, column_blocks.count), context, args, pass.geometry.packs,
            inverse_of(args.width), column_blocks.count / pass.geometry.pieces,
            column_blocks.lanes);
      });
}

}  // namespace foldnorm::cuda
