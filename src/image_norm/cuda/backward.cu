#include "image_norm/cuda/launch.cuh"
#include "image_norm/sides.h"

namespace foldnorm::cuda {
namespace {

template <class Family>
using Math = ImageMath<Family, Gpu, ImageNormBackward>;
using Total = Partial<Sums<4>>;

// Where the merged sums are, if a later kernel needs them. A BatchNorm's groups are its channels.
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
  const std::int64_t first_group = block.first_group(math.groups_in_sample());
  ChannelTerms<float> terms[N];
  block.load_terms(math, terms);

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
      if (Math<Family>::kNormThenGate && totals.groups == nullptr) return;  // it is frozen
      const int channel = block.channel(j);
      terms[j] =
          math.pulled(terms[j], channel, totals.groups[first_group + block.group_in_layer(j)].entry,
                      joins_samples(problem) ? totals.channels[channel].entry : Sums<4>{});
    });
  } else {
    constexpr bool kHasSides = Math<Family>::kHasSides;
    unrolled<N>([&](int j) { sums[j] = Family::completed(sums[j], terms[j], problem.formula); });
    const auto for_channel = [&](int j) { return sums[j]; };
    const auto for_group = [&](int j) {
      return kHasSides ? Conditioned::for_group(sums[j], terms[j].weight) : sums[j];
    };
    const auto pull = [&](int j, const Sums<4>& total) {
      terms[j] = math.pulled(terms[j], block.channel(j), total, {});
      if (kHasSides && totals.groups != nullptr && (block.piece | block.walker) == 0 &&
          !block.is_idle)
        totals.groups[first_group + block.group_in_layer(j)] = {total};
    };
    const bool is_one_team = Piece::kHolds && tiling.is_one_team;
    const bool joins = maps && !is_one_team;
    block.template fill_table<N>([&](int j) { return joins ? for_group(j) : for_channel(j); });
    if (joins) {
      block.template join<Sums<4>>([](int /*group*/, const Sums<4>& total) { return total; });
      if constexpr (kHasSides) block.template fill_table<N>(for_channel);
      unrolled<N>([&](int j) { pull(j, block.template total<Sums<4>>(j)); });
    } else if (maps) {
      Sums<2> own = {};  // a group needs only the last two
      unrolled<N>([&](int j) { own = merge(own, {{for_group(j)[2], for_group(j)[3]}}); });
      const Sums<2> total = fold(block.is_idle ? Sums<2>{} : own);
      unrolled<N>([&](int j) { pull(j, {{0, 0, total.value[0], total.value[1]}}); });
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
  if (tiling.step != Step::map && partials != nullptr) block.keep_channels(partials, is_first_turn);
}

// `partials` is null if nobody needs each channel's sums.
template <class Family, class Piece>
__global__ void __maxnreg__(registers_for<Piece>(Math<Family>::kHasSides))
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

// One of the partial sums, which are [sample][piece][channel].
struct PartialPlace {
  __device__ PartialPlace(std::int64_t index, int channels, unsigned pieces) {
    const std::int64_t row = index / channels;
    channel = static_cast<int>(index - row * channels);
    sample = static_cast<unsigned>(row) / pieces;
    is_first_piece = row == sample * pieces;
  }

  int channel;
  std::int64_t sample;
  bool is_first_piece;
};

struct KeepTotalsOfSides {
  Math<Conditioned> math;
  Total* groups;
  unsigned pieces;

  [[nodiscard]] __device__ Sums<4> share(int /*job*/, std::int64_t index,
                                         const Sums<4>& own) const {
    const PartialPlace at(index, math.args.problem.channels, pieces);
    return Conditioned::for_group(own, math.parameters(at.sample, at.channel).weight);
  }

  __device__ void operator()(int /*job*/, std::int64_t row, const Sums<4>& total) const {
    groups[row] = {total};
  }
};

struct WriteSideGradients {
  SideGradients<Gpu> sides;
  const Total* groups;
  unsigned pieces;

  [[nodiscard]] __device__ Sums<4> share(int job, std::int64_t index, const Sums<4>& own) const {
    const PartialPlace at(index, sides.math.args.problem.channels, pieces);
    const Total group = groups != nullptr ? groups[sides.group_of(at.sample, at.channel)] : Total{};
    return sides.shares(at.sample, at.channel, own, group.entry, at.is_first_piece, job == 1);
  }

  __device__ void operator()(int job, std::int64_t row, const Sums<4>& total) const {
    if (job == 1) return sides.write_channel(static_cast<int>(row), total);
    const PartialPlace at(row, sides.math.args.problem.channels, 1);
    sides.write_instance(at.sample, at.channel, total);
  }
};

}  // namespace

template <>
void run(const ImageNormBackward& args, const plan::ImagePlan& plan, const Context& context,
         std::byte* workspace) {
  if (plan.small) return run_small(args, *plan.small, plan.overlaps_caller, context);
  const ImageNorm& problem = args.problem;
  Total* partials = plan.partials_bytes > 0 ? reinterpret_cast<Total*>(workspace) : nullptr;
  Totals totals = {};
  if (plan.totals_bytes > 0) {
    totals.groups = reinterpret_cast<Total*>(workspace + plan.partials_bytes);
    totals.channels =
        totals.groups + (is_batch_norm(problem) ? 0 : problem.samples * problem.groups);
  }
  const bool has_residual = args.grad_residual.data != nullptr;
  const bool overlaps = plan.overlaps_launches;
  // A map starts to load before it waits, so what it loads must be there when it starts.
  const bool map_overlaps = overlaps && plan.first && !has_residual;
  with_family(problem, [&]<class Family>(Family) {
    const Math<Family> math(past_residual(args));
    const auto launch_pass = [&](const plan::ImagePass& pass, bool starts_early) {
      with_piece<true>(pass, problem.input.dtype, starts_early,
                       [&](auto piece, const Launch& shape) {
                         launch<image_backward<Family, typename decltype(piece)::type>>(
                             shape, context, math, pass.tiling, partials, totals);
                       });
    };
    const auto merge_and_map = [&](auto keep_totals) {
      launch_merge(partials, plan.merge, keep_totals, overlaps, context,
                   !plan.map || !map_overlaps);
      if (plan.map && plan.map->streams) {
        differentiate_residual(args, *plan.map, nullptr, totals.groups, context);
      } else if (plan.map) {
        launch_pass(*plan.map, map_overlaps);
      }
    };
    if (has_residual) {
      differentiate_residual(args, plan.first.value(), partials, nullptr, context);
    } else if (plan.first) {
      launch_pass(*plan.first, false);
    }
    if constexpr (Math<Family>::kHasSides) {
      const unsigned pieces = plan.first ? plan.first->tiling.pieces : 1;
      merge_and_map(KeepTotalsOfSides{math, totals.groups, pieces});
      launch_merge(partials, plan.merge_sides, WriteSideGradients{{math}, totals.groups, pieces},
                   overlaps, context);
    } else {
      merge_and_map(KeepTotals<Family>{math, totals});
    }
  });
}

}  // namespace foldnorm::cuda
