#include "row_norm/cuda/conditioned_row.cuh"

namespace foldnorm::cuda {
namespace {

// Adds up the block's teams, a few columns of each thread at a time.
template <class Row, int kSums>
__device__ __forceinline__ void keep_sums(const Row& row, const typename Row::Slice& slice,
                                          Partial<Sums<kSums>>* partials) {
  constexpr int N = Row::Slice::kPack;
  constexpr int kInRound = plan::kColumnsInRound;
  auto* table = reinterpret_cast<Partial<Sums<kSums>>*>(shared_memory());  // [j][team][thread]
  const unsigned threads = blockDim.x * blockDim.y;
  unrolled<N * Row::Slice::kPacks / kInRound>([&](int round) {
    __syncthreads();
    unrolled<kInRound>([&](int j) {
      table[j * threads + threadIdx.y * blockDim.x + threadIdx.x] = {
          row.sums[round * kInRound + j]};
    });
    __syncthreads();
    // The teams share out a thread's columns.
    unrolled<kInRound>([&](int j) {
      const int i = round * kInRound + j;
      if (threadIdx.y != j % blockDim.y || !slice.has_pack(i / N)) return;
      partials[slice.column[i / N] + i % N] = {
          merge_range<Sums<kSums>>(threadIdx.x, blockDim.x, threads,
                                   [&](unsigned at) { return table[j * threads + at].entry; })};
    });
  });
}

// `partials` is [block][column], or null if no gradient needs them.
template <class Steps, int N>
__global__ void __launch_bounds__(plan::most_conditioned_threads(Steps::kSetSums, true), 1)
    conditioned_backward(const __grid_constant__ ConditionedNormBackward args,
                         const __grid_constant__ plan::ConditionedRows rows, float4* pieces,
                         bool maps, Partial<Sums<Steps::kSetSums>>* partials) {
  using Math = typename Steps::Math;
  constexpr bool kRotates = std::is_same_v<Steps, Rotation>;
  using Row = ConditionedRow<N, plan::conditioned_elements(N, true, kRotates) / N, Steps::kSetSums>;
  const ConditionedNorm& problem = args.problem;
  const typename Row::Slice slice(problem, rows.packs, kRotates && rows.is_paired, threadIdx.x,
                                  blockIdx.y);
  const unsigned set = blockIdx.x / rows.by_set;
  const unsigned first = (blockIdx.x - set * rows.set_blocks) * blockDim.y + threadIdx.y;
  const auto row_in = [&](int turn) { return first + turn * rows.set_blocks * blockDim.y; };
  Row row(problem, rows, slice);
  TeamFold fold(shared_memory(), 1);
  await_previous_kernel();
  if (partials != nullptr && maps) let_next_kernel_start();

  // The last rows are the likeliest to be in L2 still.
  const int ahead = rows.ahead % 4;
#pragma unroll 1
  for (int turn = rows.turns - 1 + ahead; turn >= 0; --turn) {
    if (turn >= ahead && row_in(turn - ahead) < rows.in_set) {
      row.go_to(set, row_in(turn - ahead), false);
      row.expect(problem.input);
      row.expect(args.grad_output);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row.start(args.statistics)));
      Steps::expect(row, args);
    }
    if (turn >= rows.turns) continue;
    const unsigned index = min(row_in(turn), rows.in_set - 1);
    const bool is_real = index == row_in(turn);
    row.go_to(set, index, is_real && maps);
    const float2 saved = *reinterpret_cast<const float2*>(row.start(args.statistics));
    typename Row::Values z;
    typename Row::Values g;
    Steps::through_epilogue(row, args, {saved.x, saved.y}, z, g);
    const auto total =
        join_pieces(fold(fold_gradient<Math>(slice, z, g)),
                    pieces + std::uint64_t{set * rows.in_set + index} * gridDim.y, is_real, maps);
    if (!maps) continue;
    through_norm<Math>(row, problem.norm, total, rows.inverse_width, saved.y, z, g);
    Steps::through_prologue(row, args, g);
  }
  if (partials != nullptr && maps)
    keep_sums(row, slice, partials + std::uint64_t{blockIdx.x} * problem.width);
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
  for_each_conditioned_launch(
      args, plan, [&]<class Steps>(Steps, auto pack, const Launch& shape, bool maps) {
        using Entry = Partial<Sums<Steps::kSetSums>>;
        Entry* partials = plan.partials_bytes > 0
                              ? reinterpret_cast<Entry*>(workspace + plan.statistics_bytes)
                              : nullptr;
        launch<conditioned_backward<Steps, decltype(pack)::value>>(
            shape, context, args, plan.rows, reinterpret_cast<float4*>(workspace), maps, partials);
        if (!maps) return;
        launch_merge(partials, plan.merge,
                     WriteSetGradients<Steps::kSetSums>{{args}, plan.rows.by_set},
                     plan.overlaps_launches, context);
      });
}

}  // namespace foldnorm::cuda
