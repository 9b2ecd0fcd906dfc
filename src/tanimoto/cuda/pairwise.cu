// Turns a matrix of products into similarities.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "common/cuda/unrolled.cuh"
#include "tanimoto/formulas.h"
#include "tanimoto/plan/columns.h"

namespace foldnorm::cuda {
namespace {

constexpr int N = plan::kColumnRun;

__global__ void __launch_bounds__(plan::kMaxColumnThreads)
    pairwise(const __grid_constant__ PairwiseTanimoto args) {
  const std::int64_t first = (std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  const std::int64_t left = args.batches * args.rows * args.columns - first;
  if (left <= 0) return;
  float* own = args.products + first;
  float values[N] = {};
  if (left >= N && misalignment(own) == 0) {
    Pack<DType::float32>::stream(own).unpack(values);
  } else {
    unrolled<N>([&](int j) {
      if (j < left) values[j] = own[j];
    });
  }

  std::int64_t row = first / args.columns;  // counted through all batches
  std::int64_t column = first - row * args.columns;
  const auto y_squares_for = [&](std::int64_t each) {
    return args.y_squares + (args.batches == 1 ? 0 : each / args.rows * args.columns);
  };
  const float* y_squares = y_squares_for(row);
  unrolled<N>([&](int j) {
    if (j >= left) return;
    values[j] = Tanimoto::similarity<float>({{values[j], args.x_squares[row], y_squares[column]}},
                                            args.eps);
    if (++column < args.columns) return;
    column = 0;
    y_squares = y_squares_for(++row);
  });
  store_four({args.products, DType::float32}, first, values, left);
}

}  // namespace

template <>
void run(const PairwiseTanimoto& args, const plan::PairwisePlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  launch<pairwise>({.grid = dim3(plan.blocks), .block = dim3(plan::kMaxColumnThreads)}, context,
                   args);
}

}  // namespace foldnorm::cuda
