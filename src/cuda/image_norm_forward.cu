#include "cuda/image_block.cuh"

namespace foldnorm::cuda {
namespace {

template <class Family>
using Math = ImageMath<Family, Gpu, ImageNormForward>;

template <class Family, int kGrain>
__global__ void __maxnreg__(plan::kGrains[kGrain].forward_registers)
    image_forward(const __grid_constant__ Math<Family> math,
                  const __grid_constant__ ImageTiling tiling, Partial<Moments>* partials) {
  using Block = ImageBlock<kGrain, false>;
  constexpr int N = Block::kChannels;
  const ImageNorm& problem = math.args.problem;
  const DType dtype = problem.input.dtype;
  if (tiling.step == Step::fold) let_next_kernel_start();
  const Block block(tiling);
  block.start_loading();
  const std::int64_t first_group = block.first_group(problem.groups);
  if (tiling.step == Step::map) await_previous_kernel();

  ChannelTerms<float> terms[N];
  GroupScale groups[N];
  if (tiling.step != Step::fold)
    unrolled<N>([&](int j) { terms[j] = math.parameters(block.channel(j)); });
  if (tiling.step == Step::map) {
    unrolled<N>([&](int j) { groups[j] = math.saved(first_group + block.group_in_layer(j)); });
  } else {
    RunningMoments<N> moments;
    block.fold(dtype, dtype, [&](const auto& x, const auto&) { moments.add(x); });
    if (N == 1 || tiling.merges_slot) {
      block.template fill_table<1>([&](int) { return moments.merged(); });
    } else {
      block.template fill_table<N>([&](int j) { return moments[j]; });
    }
    if (tiling.step == Step::fold) {
      partials += (block.partials_row * tiling.layers + block.layer()) * tiling.by_group.count;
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
  block.map(dtype, dtype, math.args.output, [&](auto& x, const auto&) {
    with_gate<Family::kHasGate>(problem.gate, [&](auto gate) {
      x.for_each([&](int k, int j) {
        x.value[k][j] =
            Family::template output<Gpu, decltype(gate)::value>(terms[j % N], x.value[k][j]);
      });
    });
  });
}

template <class Family>
struct SaveStatistics {
  Math<Family> math;

  __device__ void operator()(int job, std::int64_t row, const Moments& total) const {
    if (job == 0) {
      math.save(row, math.scale_of(total));
    } else if constexpr (Math<Family>::kMaximum) {
      math.save_batch(static_cast<int>(row), total);
    }
  }
};

}  // namespace

void run(const ImageNormForward& args, const plan::ImagePlan& plan, const Context& context,
         std::byte* workspace) {
  auto* partials = reinterpret_cast<Partial<Moments>*>(workspace);
  with_family(args.problem.formula, [&]<class Family>(Family) {
    const Math<Family> math(args);
    const auto launch_pass = [&](const plan::ImagePass& pass, bool overlaps) {
      with_image_kernel(pass, overlaps, [&](auto grain, const Launch& shape) {
        launch<image_forward<Family, decltype(grain)::value>>(shape, context, math, pass.tiling,
                                                              partials);
      });
    };
    if (plan.first) launch_pass(*plan.first, false);
    launch_merge(partials, plan.merge, SaveStatistics<Family>{math}, plan.overlaps_launches,
                 context);
    if (plan.map) launch_pass(*plan.map, plan.overlaps_launches);
  });
}

}  // namespace foldnorm::cuda
