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

// Likewise. The code for sm_90 needs the fewest.
constexpr int rotation_registers(int pack) {
#if __CUDA_ARCH__ == 900
  return pack == 8 ? 72 : 80;
#else
  return pack == 8 ? 80 : 96;
#endif
}

// A team past the last row repeats that row and writes nothing, so it can join every barrier.
struct TeamRow {
  unsigned own = blockIdx.x * blockDim.y + threadIdx.y;
  unsigned index;

  explicit __device__ __forceinline__ TeamRow(const plan::ConditionedRows& rows)
      : index(min(own, rows.all - 1)) {}

  [[nodiscard]] __device__ __forceinline__ bool is_real() const { return own == index; }

  [[nodiscard]] __device__ __forceinline__ RowPlace place(const plan::ConditionedRows& rows) const {
    const unsigned set = index / rows.by_set;
    return {rows, set, index - set * rows.in_set};
  }

  __device__ __forceinline__ void save(const Volume& statistics, const RowPlace& place,
                                       RowScale scale) const {
    if (is_there(statistics) && (threadIdx.x | blockIdx.y) == 0 && is_real())
      *reinterpret_cast<float2*>(place.in(statistics)) = {scale.mean, scale.rstd};
  }
};

template <class Steps, int N, int K>
__global__ void __maxnreg__(registers_for<Steps>(N* K))
    conditioned_forward(const __grid_constant__ ConditionedNormForward args,
                        const __grid_constant__ plan::ConditionedRows rows, float4* pieces,
                        bool maps) {
  using Math = typename Steps::Math;
  using Stages = ConditionedStages<Steps, ConditionedNormForward, N, K>;
  using Row = ConditionedRow<N, K, Stages>;
  const typename Row::Slice slice(args.problem, rows.packs, false, threadIdx.x, blockIdx.y);
  const TeamRow team(rows);
  const RowPlace place = team.place(rows);
  const Stages stages(args, rows.staging);
  Row row(args.problem, slice, place, team.is_real() && maps, stages);
  await_previous_kernel();
  stages.start_copying(slice, place);

  typename Row::Values z;
  Steps::prologue(row, args, z);
  TeamFold fold(shared_memory(), 1);
  const auto total =
      join_pieces(fold(fold_slice<Math>(slice, z)), pieces + std::uint64_t{team.index} * gridDim.y,
                  team.is_real(), maps);
  if (!maps) return stages.finish();
  const RowScale scale = conditioned_scale<Math>(args, total, rows.inverse_width);
  team.save(args.statistics, place, scale);
  Steps::template normalize<Math>(row, scale, z);
  Steps::epilogue(row, args, z);
  row.write(args.output, z);
}

// A team takes rows that rotate alike, and keeps their factors. If it read the weight and both
// tables for each row, too few of the input's bytes would be in flight.
template <int N, int K>
__global__ void __maxnreg__(rotation_registers(N))
    rotation_forward(const __grid_constant__ ConditionedNormForward args,
                     const __grid_constant__ plan::ConditionedRows rows) {
  using Math = Rotation::Math;
  using Stages = ConditionedStages<Rotation, ConditionedNormForward, N, K>;
  using Row = ConditionedRow<N, K, Stages>;
  const typename Row::Slice slice(args.problem, rows.packs, rows.is_paired, threadIdx.x, 0);
  const TeamRow team(rows);
  RowPlace place = team.place(rows);
  const Stages stages(args, rows.staging);
  Row row(args.problem, slice, place, team.is_real(), stages);
  TeamFold fold(shared_memory(), 1);
  await_previous_kernel();
  row.ask_for(args.problem.input, place);

  typename Row::Values own;
  typename Row::Values partners;
  Rotation::factors(row, args.problem, own, partners);
#pragma unroll 1
  for (int turn = 0; turn < rows.turns; ++turn, place = place.after(rows.step)) {
    if (turn + 1 < rows.turns) row.ask_for(args.problem.input, place.after(rows.step));
    typename Row::Values z;
    typename Row::Values rotated;
    Rotation::prologue(row, args, z);
    const RowScale scale =
        conditioned_scale<Math>(args, fold(fold_slice<Math>(slice, z)), rows.inverse_width);
    team.save(args.statistics, place, scale);
    Rotation::normalize<Math>(row, scale, z);
    row.each_with_partner([&](int i, int partner) {
      rotated[i] = z[i] * own[i];
      if (row.rotates(i / N)) rotated[i] = multiply_add(z[partner], partners[i], rotated[i]);
    });
    row.write(args.output, rotated);
  }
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
        if constexpr (std::is_same_v<Steps, Rotation>) {
          launch<rotation_forward<N, kMost>>(shape, context, own, plan.rows);
        } else {
          const auto launch_with = [&](auto packs) {
            launch<conditioned_forward<Steps, N, decltype(packs)::value>>(
                shape, context, own, plan.rows, reinterpret_cast<float4*>(workspace), maps);
          };
          // An idle fifth pack would cost a sixth of the instructions.
          if constexpr (kMost == 5) {
            if (plan.rows.packs < kMost) return launch_with(std::integral_constant<int, 4>{});
          }
          launch_with(std::integral_constant<int, kMost>{});
        }
      });
}

}  // namespace foldnorm::cuda
