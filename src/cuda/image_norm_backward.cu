#include "cuda/image_block.cuh"

namespace foldnorm::cuda {
namespace {

template <class Family>
using Math = ImageMath<Family, Gpu, ImageNormBackward>;
using Total = Partial<Sums<4>>;

// Where the merged sums are, if a map of its own needs them.
struct Totals {
  Total* groups;
  Total* channels;
};

// `partials` is null if nobody needs each channel's sums.
template <class Family, int kGrain>
__global__ void __maxnreg__(plan::kGrains[kGrain].backward_registers)
    image_backward(const __grid_constant__ Math<Family> math,
                   const __grid_constant__ ImageTiling tiling, Total* partials, Totals totals) {
  using Block = ImageBlock<kGrain, true>;
  constexpr int N = Block::kChannels;
  const ImageNormBackward& args = math.args;
  const ImageNorm& problem = args.problem;
  const DType dtype = problem.input.dtype;
  if (tiling.step != Step::map) let_next_kernel_start();
  Block block(tiling);

#pragma unroll 1
  for (int turn = 0; turn < tiling.turns && block.sample < problem.samples;
       ++turn, ++block.sample) {
    if (turn > 0) __syncthreads();
    block.start_loading();
    const std::int64_t first_group = block.first_group(problem.groups);
    ChannelTerms<float> terms[N];
    unrolled<N>([&](int j) {
      terms[j] = math.in_group(math.parameters(block.channel(j)),
                               math.saved(first_group + block.group_in_layer(j)));
    });

    if (tiling.step == Step::map) {
      await_previous_kernel();
      unrolled<N>([&](int j) {
        const int channel = block.channel(j);
        terms[j] = math.pulled(terms[j], channel,
                               totals.groups[first_group + block.group_in_layer(j)].entry,
                               joins_samples(problem) ? totals.channels[channel].entry : Sums<4>{});
      });
    } else {
      Sums<4> sums[N] = {};
      block.fold(dtype, args.grad_output.dtype, [&](const auto& x, const auto& grad) {
        with_gate<Family::kHasGate>(problem.gate, [&](auto gate) {
          x.for_each([&](int k, int j) {
            Family::template add_gradient<Gpu, decltype(gate)::value>(
                sums[j % N], terms[j % N], x.value[k][j], grad.value[k][j]);
          });
        });
      });
      block.template fill_table<N>(
          [&](int j) { return Family::completed(sums[j], terms[j], problem.formula); });
      if (tiling.step == Step::whole && args.grad_input.data != nullptr) {
        block.template join<Sums<4>>([](int /*group*/, const Sums<4>& total) { return total; });
        unrolled<N>([&](int j) {
          terms[j] = math.pulled(terms[j], block.channel(j), block.template total<Sums<4>>(j), {});
        });
      } else if (block.is_cluster()) {
        await_open_mailboxes();
      }
    }

    if (tiling.step != Step::fold && args.grad_input.data != nullptr) {
      block.map(dtype, args.grad_output.dtype, args.grad_input, [&](auto& x, const auto& grad) {
        with_gate<Family::kHasGate>(problem.gate, [&](auto gate) {
          x.for_each([&](int k, int j) {
            x.value[k][j] = Family::template input_gradient<Gpu, decltype(gate)::value>(
                terms[j % N], x.value[k][j], grad.value[k][j]);
          });
        });
      });
    }

    if (tiling.step != Step::map && partials != nullptr) {
      Total* own =
          partials + (block.partials_row * tiling.layers + block.layer()) * tiling.channels;
      fold_segments<Sums<4>>(
          block.table(), tiling.by_channel, [&](int channel, int lane, const Sums<4>& total) {
            if (lane != 0) return;
            own[channel] = {turn == 0 ? total : merge(own[channel].entry, total)};
          });
    }
  }
}

template <class Family>
struct KeepTotals {
  Math<Family> math;
  Totals totals;

  __device__ void operator()(int job, std::int64_t row, const Sums<4>& total) const {
    if (totals.groups != nullptr) (job == 0 ? totals.groups : totals.channels)[row] = {total};
    if (job == 1) math.write_parameter_gradients(static_cast<int>(row), total);
  }
};

}  // namespace

void run(const ImageNormBackward& args, const plan::ImagePlan& plan, const Context& context,
         std::byte* workspace) {
  Total* partials = plan.partials_bytes > 0 ? reinterpret_cast<Total*>(workspace) : nullptr;
  Totals totals = {};
  if (plan.map) {
    totals.groups = reinterpret_cast<Total*>(workspace + plan.partials_bytes);
    totals.channels = totals.groups + args.problem.samples * args.problem.groups;
  }
  with_family(args.problem.formula, [&]<class Family>(Family) {
    const Math<Family> math(args);
    const auto launch_pass = [&](const plan::ImagePass& pass, bool overlaps) {
      with_image_kernel(pass, overlaps, [&](auto grain, const Launch& shape) {
        launch<image_backward<Family, decltype(grain)::value>>(shape, context, math, pass.tiling,
                                                               partials, totals);
      });
    };
    if (plan.first) launch_pass(*plan.first, false);
    launch_merge(partials, plan.merge, KeepTotals<Family>{math, totals}, plan.overlaps_launches,
                 context);
    if (plan.map) launch_pass(*plan.map, plan.overlaps_launches);
  });
}

}  // namespace foldnorm::cuda
