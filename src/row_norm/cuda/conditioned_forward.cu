#include "row_norm/cuda/conditioned_row.cuh"

namespace foldnorm::cuda {
namespace {

// The fewest that need no spill.
template <class Steps>
constexpr int registers_for(int elements) {
  if (elements < 32) return 64;
  return std::is_same_v<Steps, Gating<false>> ? 96 : 72;
}

template <class Steps, int N>
constexpr int kElements = plan::conditioned_elements(N, false, std::is_same_v<Steps, Rotation>);

template <class Steps, int N>
__global__ void __maxnreg__(registers_for<Steps>((kElements<Steps, N>)))
    conditioned_forward(const __grid_constant__ ConditionedNormForward args,
                        const __grid_constant__ plan::ConditionedRows rows, float4* pieces,
                        bool maps) {
  using Math = typename Steps::Math;
  constexpr bool kRotates = std::is_same_v<Steps, Rotation>;
  using Row = ConditionedRow<N, kElements<Steps, N> / N, 1>;
  const typename Row::Slice slice(args.problem, rows.packs, kRotates && rows.is_paired, threadIdx.x,
                                  blockIdx.y);
  // A team past the last row repeats that row and writes nothing, so it can join every barrier.
  const unsigned own = blockIdx.x * blockDim.y + threadIdx.y;
  const unsigned index = min(own, rows.all - 1);
  const unsigned set = index / rows.by_set;
  Row row(args.problem, rows, slice);
  row.go_to(set, index - set * rows.in_set, own == index && maps);
  await_previous_kernel();
  if (rows.ahead != 0) {
    row.expect(args.problem.input);
    Steps::expect(row, args);
  }

  typename Row::Values z;
  Steps::prologue(row, args, z);
  TeamFold fold(shared_memory(), 1);
  const auto total = join_pieces(fold(fold_slice<Math>(slice, z)),
                                 pieces + std::uint64_t{index} * gridDim.y, own == index, maps);
  if (!maps) return;
  const RowScale scale = conditioned_scale<Math>(args, total, rows.inverse_width);
  Steps::template normalize<Math>(row, scale, z);
  Steps::epilogue(row, args, z);
  row.write(args.output, z);
  if (is_there(args.statistics) && (threadIdx.x | blockIdx.y) == 0 && own == index)
    *reinterpret_cast<float2*>(row.start(args.statistics)) = {scale.mean, scale.rstd};
}

}  // namespace

template <>
void run(const ConditionedNormForward& args, const plan::ConditionedPlan& plan,
         const Context& context, std::byte* workspace) {
  for_each_conditioned_launch(
      args, plan, [&](auto steps, auto pack, const Launch& shape, bool maps) {
        launch<conditioned_forward<decltype(steps), decltype(pack)::value>>(
            shape, context, args, plan.rows, reinterpret_cast<float4*>(workspace), maps);
      });
}

}  // namespace foldnorm::cuda
