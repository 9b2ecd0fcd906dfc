#include "image_norm/cuda/launch.cuh"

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

template <class Piece, class Family>
__device__ __forceinline__ void differentiate(const Math<Family>& math,
                                              const typename Piece::Block& block,
                                              bool is_first_turn, Total* partials, Totals totals) {
  constexpr int N = Piece::Block::kChannels;
  const ImageNormBackward& args = math.args;
  const ImageNorm& problem = args.problem;
  const ImageTiling& tiling = block.tiling;
  const bool maps = tiling.step != Step::fold && args.grad_input.data != nullptr;
  Piece piece(block, problem.input, args.grad_output);
  TeamFold fold = block.enter_cluster();
  const std::int64_t first_group = block.first_group(problem.groups);
  GroupScale groups[N];
  ChannelTerms<float> terms[N];
  unrolled<N>([&](int j) { groups[j] = math.saved(first_group + block.group_in_layer(j)); });
  block.load_parameters(math, terms);
  unrolled<N>([&](int j) { terms[j] = math.in_group(terms[j], groups[j]); });

  Sums<4> sums[N] = {};
  if (Piece::kHolds || tiling.step != Step::map) {
    piece.template fold<typename Family::Gates>(problem.gate, [&](auto gate, int j, float x,
                                                                  float grad) {
      return Family::template add_gradient<Gpu, decltype(gate)::value>(sums[j], terms[j], x, grad);
    });
  }
  if (tiling.step == Step::map) {
    await_previous_kernel();
    unrolled<N>([&](int j) {
      const int channel = block.channel(j);
      terms[j] =
          math.pulled(terms[j], channel, totals.groups[first_group + block.group_in_layer(j)].entry,
                      joins_samples(problem) ? totals.channels[channel].entry : Sums<4>{});
    });
  } else {
    unrolled<N>([&](int j) { sums[j] = Family::completed(sums[j], terms[j], problem.formula); });
    block.template fill_table<N>([&](int j) { return sums[j]; });
    if (Piece::kHolds && tiling.is_one_team && maps) {
      Sums<2> own = {};  // a group needs only the last two
      unrolled<N>([&](int j) { own = merge(own, {{sums[j].value[2], sums[j].value[3]}}); });
      const Sums<2> total = fold(block.is_idle ? Sums<2>{} : own);
      unrolled<N>([&](int j) {
        terms[j] =
            math.pulled(terms[j], block.channel(j), {{0, 0, total.value[0], total.value[1]}}, {});
      });
    } else if (maps) {
      block.template join<Sums<4>>([](int /*group*/, const Sums<4>& total) { return total; });
      unrolled<N>([&](int j) {
        terms[j] = math.pulled(terms[j], block.channel(j), block.template total<Sums<4>>(j), {});
      });
    } else {
      block.leave_cluster();
    }
  }

  if (maps) {
    piece.template map<typename Family::Gates>(
        problem.gate, args.grad_input,
        [&](auto gate, int j, float x, float grad) {
          return through_gate<Family, Gpu, decltype(gate)::value>(terms[j], x, grad);
        },
        [&](int j, float x, float gated) { return input_gradient(terms[j], x, gated); });
  }
  if (tiling.step == Step::map || partials == nullptr) return;
  __syncthreads();
  Total* own = partials + block.first_partial(tiling.channels);
  fold_segments<Sums<4>>(
      block.table(), tiling.by_channel, [&](int channel, int lane, const Sums<4>& total) {
        if (lane != 0) return;
        own[channel] = {is_first_turn ? total : merge(own[channel].entry, total)};
      });
}

// `partials` is null if nobody needs each channel's sums.
template <class Family, class Piece>
__global__ void __maxnreg__(registers_for<Piece>(false))
    image_backward(const __grid_constant__ Math<Family> math,
                   const __grid_constant__ ImageTiling tiling, Total* partials, Totals totals) {
  if (tiling.step != Step::map && partials != nullptr) let_next_kernel_start();
  typename Piece::Block block(tiling);
#pragma unroll 1
  for (unsigned turn = 0;; __syncthreads()) {
    differentiate<Piece>(math, block, turn == 0, partials, totals);
    if (Piece::kHolds || ++turn == tiling.turns || ++block.sample == math.args.problem.samples)
      return;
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

template <>
void run(const ImageNormBackward& args, const plan::ImagePlan& plan, const Context& context,
         std::byte* workspace) {
  if (plan.small) return run_small(args, *plan.small, plan.overlaps_caller, context);
  Total* partials = plan.partials_bytes > 0 ? reinterpret_cast<Total*>(workspace) : nullptr;
  Totals totals = {};
  if (plan.map) {
    totals.groups = reinterpret_cast<Total*>(workspace + plan.partials_bytes);
    totals.channels = totals.groups + args.problem.samples * args.problem.groups;
  }
  with_family(args.problem.formula, [&]<class Family>(Family) {
    const Math<Family> math(args);
    const auto launch_pass = [&](const plan::ImagePass& pass, bool overlaps) {
      with_piece<true>(pass, args.problem.input.dtype, overlaps,
                       [&](auto piece, const Launch& shape) {
                         launch<image_backward<Family, typename decltype(piece)::type>>(
                             shape, context, math, pass.tiling, partials, totals);
                       });
    };
    if (plan.first) launch_pass(*plan.first, false);
    launch_merge(partials, plan.merge, KeepTotals<Family>{math, totals}, plan.overlaps_launches,
                 context, !plan.map);
    if (plan.map) launch_pass(*plan.map, plan.overlaps_launches);
  });
}

}  // namespace foldnorm::cuda
