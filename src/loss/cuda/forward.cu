#include "common/cuda/merge_rows.cuh"
#include "common/cuda/segments.cuh"
#include "loss/cuda/planes.h"
#include "loss/cuda/tiles.cuh"

namespace foldnorm::cuda {
namespace {

using Statistic = OverlapMath::Statistic<>;
using Row = OverlapMath::Row;

// Adds up `values` over the lanes of a warp that are a multiple of `lanes` apart, and calls
// take(index, total) in one of them for each. At every step a lane keeps half of its values and
// gives the others away, so that all steps together take about one shuffle a value.
template <int kDistance, int N, class Take>
__device__ __forceinline__ void fold_and_scatter(const float (&values)[N], int lanes, int first,
                                                 int count, Take take) {
  if constexpr (kDistance > 0) {
    if (kDistance >= lanes) {
      constexpr int kHalf = (N + 1) / 2;
      const bool upper = (threadIdx.x & kDistance) != 0;
      float kept[kHalf];
      unrolled<kHalf>([&](int i) {
        const float high = i + kHalf < N ? values[(i + kHalf) % N] : 0;
        kept[i] = (upper ? high : values[i]) +
                  __shfl_xor_sync(kAllLanes, upper ? values[i] : high, kDistance);
      });
      return fold_and_scatter<kDistance / 2>(kept, lanes, upper ? first + kHalf : first,
                                             upper ? count - kHalf : min(count, kHalf), take);
    }
  }
  unrolled<N>([&](int i) {
    if (i < count) take(first + i, values[i]);
  });
}

// Calls take(class, the block's sums) in one thread for each class.
template <class Slots, class Take>
__device__ __forceinline__ void fold_block(const Slots& slots, const Statistic (&sums)[Slots::K],
                                           int classes, Take take) {
  constexpr int kValues = 3 * Slots::K;
  float values[kValues];
  unrolled<kValues>([&](int i) { values[i] = sums[i / 3].value[i % 3]; });
  auto* shared = reinterpret_cast<float*>(shared_memory());
  const int for_warp = kValues * slots.lanes;
  fold_and_scatter<kWarp / 2>(values, slots.lanes, 0, kValues, [&](int index, float total) {
    shared[threadIdx.x / kWarp * for_warp + index * slots.lanes + slots.lane] = total;
  });
  __syncthreads();
  for (int c = threadIdx.x; c < classes; c += blockDim.x) {
    const float* first = shared + 3 * (c - slots.lane) + slots.lane;
    Statistic total = {};
    unrolled<plan::kMaxLossThreads / kWarp>([&](int warp) {
      if (warp * kWarp >= blockDim.x) return;
      unrolled<3>([&](int i) { total.value[i] += first[warp * for_warp + i * slots.lanes]; });
    });
    take(c, total);
  }
}

// The cross entropy reads the logits again from their tile, since their registers now hold the
// predictions. Under a softmax a label needs only its own.
template <class Slots>
__device__ __forceinline__ EntropyMath::Statistic entropy_of_labels(
    const OverlapLoss& problem, const Slots& slots, const Tile& input, int position,
    const Labels<Slots>& labels, const Normalizers<Slots::V>& softmax) {
  constexpr int V = Slots::V;
  float logits[V];
  with_dtype(problem.input.dtype, [&](auto tag) {
    unrolled<V>([&](int v) {
      logits[v] = load_element<decltype(tag)::value>(
          input.at(position + v * slots.position_step, labels.class_at(v, problem.classes)), 0);
    });
  });
  EntropyMath::Statistic sums = {};
  const auto add = [&](int v, float weight, float log_total) {
    sums = merge(
        sums,
        {{EntropyMath::of_softmax<Gpu>(logits[v], weight, softmax.most[v], log_total), weight}});
  };
  if (problem.cross_entropy.class_weight != nullptr) {
    unrolled<V>([&](int v) {
      if (!labels.counts(v)) return;
      add(v, EntropyMath::weight_of(problem, labels.class_at(v, problem.classes)),
          logf(softmax.total[v]));
    });
  } else {
    // A logarithm costs as much as three classes, so one serves all positions. No total is above
    // the number of classes, so their product cannot overflow.
    float totals = 1;
    unrolled<V>([&](int v) {
      if (!labels.counts(v)) return;
      add(v, 1, 0);
      totals *= softmax.total[v];
    });
    sums.value[0] += logf(totals);
  }
  return slots.lane == 0 ? sums : EntropyMath::Statistic{};
}

template <LossKernel kKernel, class Slots>
__device__ __forceinline__ EntropyMath::Statistic entropy_of_round(
    const OverlapLoss& problem, const Slots& slots, const Tile& input, int position,
    const Targets<Slots, kKernel>& targets, const Normalizers<Slots::V>& softmax) {
  const bool is_softmax = problem.activation == Activation::softmax;
  if constexpr (kKernel != LossKernel::dense) {
    if (is_softmax) return entropy_of_labels(problem, slots, input, position, targets, softmax);
  }
  typename Slots::Values logits;
  slots.load(input, position, 0, logits, problem.input.dtype);
  EntropyMath::Statistic sums = {};
  unrolled<Slots::V>([&](int v) {
    if (!targets.counts(v)) return;
    const float log_total = is_softmax ? logf(softmax.total[v]) : 0;
    unrolled<Slots::K>([&](int k) {
      if (!slots.has(k) || !targets.counts(v, k)) return;
      const float t = OverlapMath::as_probability<Gpu>(targets.t(v, k));
      const float weight = EntropyMath::weight_of(problem, slots.lane + k * slots.lanes);
      sums.value[0] += is_softmax ? EntropyMath::of_softmax<Gpu>(logits[v][k], t * weight,
                                                                 softmax.most[v], log_total)
                                  : EntropyMath::of_sigmoid<Gpu>(logits[v][k], t, weight);
      sums.value[1] += 1;
    });
  });
  return sums;
}

// `partials` is [group][class][block of that group].
template <int kVariant, LossKernel kKernel>
__global__ void __maxnreg__(plan::kLossRegisters)
    loss_forward(const __grid_constant__ OverlapLoss problem,
                 const __grid_constant__ LossTiling tiling, const LabelCodes codes,
                 float4* partials) {
  constexpr bool kLabels = kKernel != LossKernel::dense;
  using Slots = LossSlots<kVariant, kLabels>;
  await_previous_kernel();
  let_next_kernel_start();
  const LossStream stream(problem, tiling);
  const Slots slots(problem.classes, tiling.lanes);
  Statistic sums[Slots::K] = {};
  EntropyMath::Statistic entropy = {};
  bool has_stray = false;

  stream.for_each_tile([&](const Tile& input, const Tile& target, unsigned, int positions) {
#pragma unroll 1
    for (int round = 0; round < positions; round += Slots::V * slots.position_step) {
      const int position = round + slots.first_position;
      const Targets<Slots, kKernel> targets(problem, codes, slots, target, position, positions);
      has_stray |= targets.has_stray;
      typename Slots::Values p;
      const auto softmax =
          load_predictions<kKernel, /*kChecks=*/true>(problem, slots, input, position, p);
      OverlapMath::with_sums_of(overlap_of<kKernel>(problem), [&](auto overlap) {
        unrolled<Slots::V>([&](int v) {
          if (!targets.counts(v)) return;
          unrolled<Slots::K>([&](int k) {
            if (!targets.counts(v, k)) return;
            const float t = targets.t(v, k);
            OverlapMath::add<decltype(overlap)::value>(
                sums[k], p[v][k], kLabels ? t : OverlapMath::as_probability<Gpu>(t));
          });
        });
      });
      if constexpr (kKernel != LossKernel::labels) {
        if (!has_entropy<kKernel>(problem)) continue;
        entropy = merge(
            entropy, entropy_of_round<kKernel>(problem, slots, input, position, targets, softmax));
      }
    }
  });

  const bool is_spoiled = __syncthreads_or(has_stray) != 0;  // and the stages are free
  if (has_entropy<kKernel>(problem)) {
    entropy = fold_to_first_thread(entropy, shared_memory());
    __syncthreads();
  }
  fold_block(slots, sums, problem.classes, [&](int c, const Statistic& own) {
    Row total = OverlapMath::row_of(problem, own, c == 0 ? entropy : EntropyMath::Statistic{});
    if (is_spoiled) total = {{NAN, NAN, NAN, total.value[OverlapMath::kEntropyShare]}};
    const std::int64_t row = std::int64_t{stream.sample} * problem.classes + c;
    partials[problem.batch ? std::int64_t{c} * gridDim.x + blockIdx.x
                           : row * tiling.pieces + stream.piece] = to_slot(total);
  });
}

struct Score {
  OverlapMath::Scoring scoring;
  int sums_for_class;
  bool is_unscored;
  float* sums;
  float* losses;      // if they are the result
  float4* to_reduce;  // otherwise

  __device__ void operator()(std::int64_t row, const Row& total) const {
    const auto store = [&](float* to) {
      unrolled<4>([&](int i) {
        if (i < sums_for_class) to[sums_for_class * row + i] = total.value[i];
      });
    };
    if (sums != nullptr) store(sums);
    if (is_unscored) return store(losses);
    const std::int64_t group = row / scoring.classes();
    const int c = static_cast<int>(row - group * scoring.classes());
    const float loss = scoring.has_loss(c) ? scoring.loss(total, c) : 0;
    if (to_reduce != nullptr) {
      to_reduce[row] = {loss, total.value[OverlapMath::kEntropy],
                        total.value[OverlapMath::kEntropyShare], 0};
    } else if (scoring.has_loss(c)) {
      losses[scoring.index_of(group, c)] = loss;
    }
  }
};

struct Reduce {
  CrossEntropy entropy;
  float divisor;
  float* loss;
  float* sums;

  __device__ void operator()(std::int64_t /*row*/, const Sums<3>& totals) const {
    *loss = OverlapMath::reduced(entropy, divisor, totals);
    if (entropy.is_added && sums != nullptr) sums[OverlapMath::kEntropyShare] = totals.value[2];
  }
};

// Both merges in one block, which saves a small problem a launch.
__global__ void __launch_bounds__(plan::kMaxLossThreads)
    score_and_reduce(const float4* partials, const __grid_constant__ Segments by_row,
                     const __grid_constant__ Segments all_rows, Score score, Reduce reduce) {
  score.to_reduce = slots_at(0);
  await_previous_kernel();
  fold_segments<Row>(partials, by_row, [&](int row, int lane, const Row& total) {
    if (lane == 0) score(row, total);
  });
  __syncthreads();
  fold_segments<Sums<3>>(slots_at(0), all_rows, [&](int row, int lane, const Sums<3>& total) {
    if (lane == 0) reduce(row, total);
  });
}

}  // namespace

template <>
void run(const OverlapLossForward& args, const plan::LossPlan& plan, const Context& context,
         std::byte* workspace) {
  const OverlapLoss& problem = args.problem;
  auto* partials = reinterpret_cast<float4*>(workspace);
  if (plan.planes) {
    fold_planes(problem, plan, partials, context);
  } else {
    with_loss_kernel(problem, plan, [&](auto index, auto kernel) {
      launch<loss_forward<decltype(index)::value, decltype(kernel)::value>>(
          loss_launch(problem, plan), context, problem, plan.tiling, LabelCodes(problem), partials);
    });
  }

  const std::int64_t groups = OverlapMath::groups(problem);
  const bool reduces = OverlapMath::reduces(problem);
  auto* losses = reduces ? reinterpret_cast<float4*>(workspace + plan.partials_bytes) : nullptr;
  const Score score = {OverlapMath::Scoring(problem),
                       sums_for_class(problem),
                       problem.reduction == Reduction::unscored,
                       args.sums,
                       args.loss,
                       losses};
  const Reduce reduce = {problem.cross_entropy, OverlapMath::divisor(problem), args.loss,
                         args.sums};
  const std::int64_t rows = groups * problem.classes;
  const auto count = static_cast<int>(problem.samples / groups * plan.pieces());
  if (plan.merges_once) {
    constexpr int kThreads = plan::kMaxLossThreads;
    const auto few = static_cast<int>(rows);
    return launch<score_and_reduce>({.grid = dim3(1),
                                     .block = dim3(kThreads),
                                     .shared_bytes = few * plan::kStatisticBytes,
                                     .overlaps = plan.overlaps_launches},
                                    context, static_cast<const float4*>(partials),
                                    Segments::of(few, count, 1, kThreads),
                                    Segments::of(1, few, 1, kThreads), score, reduce);
  }
  launch_merge_rows<Row>(partials, rows, count, score, plan.overlaps_launches, context, !reduces);
  if (reduces)
    launch_merge_rows<Sums<3>>(losses, 1, static_cast<int>(rows), reduce, plan.overlaps_launches,
                               context);
}

}  // namespace foldnorm::cuda
