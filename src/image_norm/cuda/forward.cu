#include "image_norm/cuda/launch.cuh"

namespace foldnorm::cuda {
namespace {

template <class Family>
using Math = ImageMath<Family, Gpu, ImageNormForward>;

// Of all a thread's elements, each with its channel's input bias.
template <class Family, int kSets, int N>
__device__ __forceinline__ Moments of_slot(const RunningMoments<kSets>& sets,
                                           const ChannelTerms<float> (&terms)[N]) {
  if constexpr (N == 1) {
    return Math<Family>::with_input_bias(sets.merged(), terms[0]);
  } else {
    const auto of = [&](int j) { return Math<Family>::with_input_bias(sets[j], terms[j]); };
    return merge_halves(merge_halves(of(0), of(1)), merge_halves(of(2), of(3)));
  }
}

// `is_first` in its call. Testing the step instead would cost the register tiles a register.
template <class Family, class Piece>
__global__ void __maxnreg__(registers_for<Piece>(Math<Family>::kMaximum || Math<Family>::kHasSides))
    image_forward(const __grid_constant__ Math<Family> math,
                  const __grid_constant__ ImageTiling tiling, Partial<Moments>* partials,
                  bool is_first) {
  constexpr int N = Piece::Block::kChannels;
  const ImageNorm& problem = math.args.problem;
  if (is_first) await_previous_kernel();
  const typename Piece::Block block(tiling);
  Piece piece(block, problem.input, problem.input);
  TeamFold fold = block.enter_cluster();
  if (tiling.step == Step::fold) let_next_kernel_start();
  const std::int64_t first_group = block.first_group(math.groups_in_sample());
  if (tiling.step == Step::map) await_previous_kernel();

  ChannelTerms<float> terms[N];
  GroupScale groups[N];
  if (tiling.step == Step::map)
    unrolled<N>([&](int j) { groups[j] = math.saved(first_group + block.group_in_layer(j)); });
  if (Math<Family>::kHasSides || tiling.step != Step::fold) block.load_parameters(math, terms);
  if (Piece::kHolds && tiling.is_one_team) {
    const GroupScale scale = math.scale_of(fold(of_slot<Family>(piece.moments(), terms)));
    if ((block.piece | threadIdx.x) == 0) math.save(first_group, scale);
    unrolled<N>([&](int j) { groups[j] = scale; });
  } else if (tiling.step != Step::map) {
    const auto moments = piece.moments();
    if (N == 1 || tiling.merges_slot) {
      block.template fill_table<1>([&](int) { return of_slot<Family>(moments, terms); });
    } else {
      block.template fill_table<N>(
          [&](int j) { return Math<Family>::with_input_bias(moments[j], terms[j]); });
    }
    if (tiling.step == Step::fold) {
      __syncthreads();
      partials += block.first_partial(tiling.by_group.count);
      return fold_segments<Moments>(block.table(), tiling.by_group,
                                    [&](int segment, int lane, const Moments& total) {
                                      if (lane == 0) partials[segment] = {total};
                                    });
    }
    block.template join<Moments>([&](int group, const Moments& total) {
      const GroupScale scale = math.scale_of(total);
      if (block.piece == 0) math.save(first_group + group, scale);
      return scale;
    });
    unrolled<N>([&](int j) { groups[j] = block.template total<GroupScale>(j); });
  }

  unrolled<N>([&](int j) { terms[j] = math.in_group(terms[j], groups[j]); });
  piece.template map<typename Family::Gates>(
      problem.gate, math.args.output,
      [&](auto gate, int j, float x, float /*grad*/) {
        return Family::template output<Gpu, decltype(gate)::value>(terms[j], x);
      },
      [](int /*j*/, float /*x*/, float output) { return output; });
}

template <class Family>
struct SaveStatistics {
  Math<Family> math;

  __device__ void operator()(int job, std::int64_t row, const Moments& total) const {
    if (job == 0) {
      math.save(row, math.scale_of(total));
    } else {
      math.save_batch(static_cast<int>(row), total);
    }
  }
};

__global__ void save_running(const __grid_constant__ Math<NormThenGate> math) {
  let_next_kernel_start();
  const unsigned channel = blockIdx.x * blockDim.x + threadIdx.x;
  if (channel < math.args.problem.channels) math.save_running(static_cast<int>(channel));
}

}  // namespace

template <>
void run(const ImageNormForward& args, const plan::ImagePlan& plan, const Context& context,
         std::byte* workspace) {
  if (plan.small) return run_small(args, *plan.small, plan.overlaps_caller, context);
  if (plan.rows) return run_rows(args, *plan.rows, plan.overlaps_caller, context);
  auto* partials = reinterpret_cast<Partial<Moments>*>(workspace);
  if (is_frozen(args.problem)) {
    constexpr unsigned kThreads = 128;
    launch<save_running>({.grid = dim3(ceil_div<unsigned>(args.problem.channels, kThreads)),
                          .block = dim3(kThreads)},
                         context, Math<NormThenGate>(args));
  }
  with_family(args.problem, [&]<class Family>(Family) {
    const Math<Family> math(args);
    const auto launch_pass = [&](const plan::ImagePass& pass, bool overlaps) {
      with_piece<false>(
          pass, args.problem.input.dtype, overlaps, [&](auto piece, const Launch& shape) {
            launch<image_forward<Family, typename decltype(piece)::type>>(
                shape, context, math, pass.tiling, partials, pass.tiling.step != Step::map);
          });
    };
    if (plan.first) launch_pass(*plan.first, plan.overlaps_caller);
    launch_merge(partials, plan.merge, SaveStatistics<Family>{math}, plan.overlaps_launches,
                 context, !plan.map);
    if (!plan.map) return;
    if (plan.map->streams) return add_residual(args, *plan.map, plan.overlaps_launches, context);
    launch_pass(*plan.map, plan.overlaps_launches);
  });
}

}  // namespace foldnorm::cuda
