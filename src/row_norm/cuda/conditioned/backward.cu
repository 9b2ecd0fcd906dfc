#include "row_norm/cuda/conditioned/stages.cuh"

namespace foldnorm::cuda {
namespace {

// Adds up the block's teams, one pack of each thread at a time, and writes adjacent columns.
template <int N, int K, int kSums>
__device__ __forceinline__ void keep_sums(const Sums<kSums>* sums,
                                          const ScatteredSlice<N, K>& slice,
                                          Partial<Sums<kSums>>* partials) {
  constexpr int kPitch = plan::set_sums_entries(N);
  const unsigned threads = blockDim.x * blockDim.y;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  auto* table = reinterpret_cast<Partial<Sums<kSums>>*>(shared_memory());
  const auto column_of = [&](unsigned owner) -> int& {
    return *reinterpret_cast<int*>(table + owner * kPitch + N);
  };
  unrolled<K>([&](int k) {
    __syncthreads();
    unrolled<N>([&](int j) { table[thread * kPitch + j] = {sums[k * N + j]}; });
    column_of(thread) = slice.has_pack(k) ? slice.column[k] : -1;
    __syncthreads();
#pragma unroll 1
    for (unsigned i = thread; i < blockDim.x * N; i += threads) {
      const int column = column_of(i / N);
      if (column < 0) continue;
      partials[column + i % N] = {merge_range<Sums<kSums>>(
          i / N, blockDim.x, threads,
          [&](unsigned owner) { return table[owner * kPitch + i % N].entry; })};
    }
  });
}

// `partials` is [block][column], or null if no gradient needs them.
template <class Steps, int N>
__global__ void __launch_bounds__(plan::most_conditioned_threads(Steps::kSetSums), 1)
    conditioned_backward(const __grid_constant__ ConditionedNormBackward args,
                         const __grid_constant__ plan::ConditionedRows rows, float4* pieces,
                         bool maps, Partial<Sums<Steps::kSetSums>>* partials) {
  using Math = typename Steps::Math;
  constexpr int K = plan::backward_packs(N);
  using Stages = ConditionedStages<Steps, ConditionedNormBackward, N, K>;
  using Row = ConditionedRow<N, K, Stages, Sums<Steps::kSetSums>>;
  const ConditionedNorm& problem = args.problem;
  const typename Row::Slice slice(problem, rows.packs,
                                  std::is_same_v<Steps, Rotation> && rows.is_paired, threadIdx.x,
                                  blockIdx.y);
  const unsigned set = blockIdx.x / rows.by_set;
  const unsigned first = (blockIdx.x - set * rows.set_blocks) * blockDim.y + threadIdx.y;
  const auto row_in = [&](int turn) { return first + turn * rows.set_blocks * blockDim.y; };
  Stages stages(args, rows.staging);
  Sums<Steps::kSetSums> sums[N * K] = {};
  TeamFold fold(shared_memory(), 1);
  await_previous_kernel();
  if (partials != nullptr && maps) let_next_kernel_start();

  // The last rows are the likeliest to be in L2 still.
  const int ahead = rows.staging.count - 1;
#pragma unroll 1
  for (int turn = rows.turns - 1 + ahead; turn >= 0; --turn) {
    if (turn >= ahead && row_in(turn - ahead) < rows.in_set)
      stages.start_copying(slice, RowPlace(rows, set, row_in(turn - ahead)));
    stages.advance();
    if (turn >= rows.turns) continue;
    // A team past the last row works on whatever it finds, so that it can join every barrier.
    const unsigned index = min(row_in(turn), rows.in_set - 1);
    const bool is_real = index == row_in(turn);
    const RowPlace place(rows, set, index);
    Row row(problem, slice, place, is_real && maps, stages, sums);
    const RowScale saved = stages.saved();
    typename Row::Values z;
    typename Row::Values g;
    Steps::through_epilogue(row, args, saved, z, g);
    const auto total =
        join_pieces(fold(fold_gradient<Math>(slice, z, g)),
                    pieces + std::uint64_t{set * rows.in_set + index} * gridDim.y, is_real, maps);
    if (!maps) continue;
    through_norm<Math>(row, problem.norm, total, rows.inverse_width, saved.rstd, z, g);
    Steps::through_prologue(row, args, g);
  }
  if (partials != nullptr && maps)
    keep_sums(sums, slice, partials + std::uint64_t{blockIdx.x} * problem.width);
}

template <int kSums>
struct WriteSetGradients {
  SetGradients<Gpu, kSums> gradients;
  plan::Divisor by_set;

  [[nodiscard]] __device__ Sums<kSums> share(int job, std::int64_t index,
                                             const Sums<kSums>& sums) const {
    if (job == 0 || !is_there(gradients.args.problem.scale)) return sums;
    const int width = gradients.args.problem.width;
    const std::int64_t block = index / width;
    return gradients.scaled(static_cast<unsigned>(block) / by_set,
                            static_cast<int>(index - block * width), sums);
  }

  __device__ void operator()(int job, std::int64_t row, const Sums<kSums>& total) const {
    if (job == 1) return gradients.write_of_all_sets(static_cast<int>(row), total);
    const int width = gradients.args.problem.width;
    gradients.write_of_set(row / width, static_cast<int>(row % width), total);
  }
};

}  // namespace

template <>
void run(const ConditionedNormBackward& args, const plan::ConditionedPlan& plan,
         const Context& context, std::byte* workspace) {
  ConditionedNormBackward own = args;
  count_bytes(own.problem, own.branch, own.statistics, own.grad_output, own.grad_sum,
              own.grad_input, own.grad_residual, own.grad_scale, own.grad_shift, own.grad_gate);
  for_each_conditioned_launch(
      args, plan, [&]<class Steps>(Steps, auto pack, const Launch& shape, bool maps) {
        using Entry = Partial<Sums<Steps::kSetSums>>;
        Entry* partials = plan.partials_bytes > 0
                              ? reinterpret_cast<Entry*>(workspace + plan.statistics_bytes)
                              : nullptr;
        launch<conditioned_backward<Steps, decltype(pack)::value>>(
            shape, context, own, plan.rows, reinterpret_cast<float4*>(workspace), maps, partials);
        if (!maps) return;
        launch_merge(partials, plan.merge,
                     WriteSetGradients<Steps::kSetSums>{{args}, plan.rows.by_set},
                     plan.overlaps_launches, context);
      });
}

}  // namespace foldnorm::cuda
