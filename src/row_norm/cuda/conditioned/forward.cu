#include "row_norm/cuda/conditioned/stages.cuh"

namespace foldnorm::cuda {
namespace {

// The fewest that need no spill.
template <class Steps>
constexpr int registers_for(int elements) {
  if (elements < 32) return 64;
  if (Steps::kConditioning != Conditioning::modulation) return 96;
  return std::is_same_v<Steps, Modulation<true>> && elements > 32 ? 96 : 80;
}

template <class Steps, int N, int K>
__global__ void __maxnreg__(registers_for<Steps>(N* K))
    conditioned_forward(const __grid_constant__ ConditionedNormForward args,
                        const __grid_constant__ plan::ConditionedRows rows, float4* pieces,
                        bool maps) {
  using Math = typename Steps::Math;
  using Stages = ConditionedStages<Steps, ConditionedNormForward, N, K>;
  using Row = ConditionedRow<N, K, Stages>;
  const typename Row::Slice slice(args.problem, rows.packs,
                                  std::is_same_v<Steps, Rotation> && rows.is_paired, threadIdx.x,
                                  blockIdx.y);
  // A team past the last row repeats that row and writes nothing, so it can join every barrier.
  const unsigned own = blockIdx.x * blockDim.y + threadIdx.y;
  const unsigned index = min(own, rows.all - 1);
  const unsigned set = index / rows.by_set;
  const RowPlace place(args.problem, rows, set, index - set * rows.in_set);
  const Stages stages(args, rows.staging);
  Row row(args.problem, slice, place, own == index && maps, stages);
  await_previous_kernel();
  stages.start_copying(slice, place);

  typename Row::Values z;
  Steps::prologue(row, args, z);
  TeamFold fold(shared_memory(), 1);
  const auto total = join_pieces(fold(fold_slice<Math>(slice, z)),
                                 pieces + std::uint64_t{index} * gridDim.y, own == index, maps);
  if (!maps) return stages.finish();
  const RowScale scale = conditioned_scale<Math>(args, total, rows.inverse_width);
  if (is_there(args.statistics) && (threadIdx.x | blockIdx.y) == 0 && own == index)
    *reinterpret_cast<float2*>(place.in(args.statistics)) = {scale.mean, scale.rstd};
  Steps::template normalize<Math>(row, scale, z);
  Steps::epilogue(row, args, z);
  row.write(args.output, z);
}

}  // namespace

template <>
void run(const ConditionedNormForward& args, const plan::ConditionedPlan& plan,
         const Context& context, std::byte* workspace) {
  ConditionedNormForward own = args;
  count_bytes(own.problem, own.residual, own.output, own.sum, own.statistics);
  for_each_conditioned_launch(
      args, plan, [&]<class Steps>(Steps, auto pack, const Launch& shape, bool maps) {
        constexpr int N = decltype(pack)::value;
        constexpr int kMost = plan::forward_packs(N, Steps::kConditioning);
        const auto launch_with = [&](auto packs) {
          launch<conditioned_forward<Steps, N, decltype(packs)::value>>(
              shape, context, own, plan.rows, reinterpret_cast<float4*>(workspace), maps);
        };
        // An idle fifth pack would cost a sixth of the instructions.
        if constexpr (kMost == 5) {
          if (plan.rows.packs < kMost) return launch_with(std::integral_constant<int, 4>{});
        }
        launch_with(std::integral_constant<int, kMost>{});
      });
}

}  // namespace foldnorm::cuda
