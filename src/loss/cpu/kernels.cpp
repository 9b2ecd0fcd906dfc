#include <atomic>

#include "loss/cpu/diagnosis.h"
#include "loss/cpu/tile.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// Calls body(sample, piece, its positions).
template <class Body>
void for_each_loss_piece(const OverlapLoss& problem, const plan::CpuPlan& plan,
                         ParallelFor parallel_for, const Body& body) {
  const std::int64_t length =
      round_up(ceil_div(problem.positions, plan.pieces), LossTile::most_positions(problem.classes));
  share_out(parallel_for, problem.samples * plan.pieces, length * problem.classes,
            [&](Range tasks) {
              for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
                body(task / plan.pieces, task % plan.pieces,
                     run_of(task % plan.pieces, length, problem.positions));
              }
            });
}

template <class Body>
FOLDNORM_INLINE void for_each_loss_tile(const OverlapLoss& problem, std::int64_t sample,
                                        Range positions, bool sums_entropy, Body body) {
  const LabelCodes codes(problem);
  const std::int64_t most = LossTile::most_positions(problem.classes);
  for (std::int64_t first = positions.begin; first < positions.end; first += most) {
    LossTile tile(problem, codes, sample,
                  {first, first + most < positions.end ? first + most : positions.end},
                  sums_entropy);
    body(tile);
  }
}

template <Overlap kOverlap>
Sums<3> sum_class(const OverlapLoss& problem, LossTile& tile, int c) {
  const bool checks_p = problem.activation == Activation::none;
  const bool checks_t = !problem.target.is_labels;
  Sums<3, Floats> sums = {};
  tile.for_each_pair(
      c, [&](std::int64_t, const Floats& p, const Floats& t, const auto& left_out) FOLDNORM_LAMBDA {
        Sums<3, Floats> more = sums;
        OverlapMath::add<kOverlap>(more, checks_p ? OverlapMath::as_probability<Cpu>(p) : p,
                                   checks_t ? OverlapMath::as_probability<Cpu>(t) : t);
        for (int k = 0; k < 3; ++k) sums.value[k] = choose(left_out, sums.value[k], more.value[k]);
      });
  return {{stdx::reduce(sums.value[0]), stdx::reduce(sums.value[1]), stdx::reduce(sums.value[2])}};
}

// `partials` is [class][sample][piece]. Returns whether any result is NaN.
inline bool score_sums(const OverlapLossForward& args, const OverlapMath::Row* partials,
                       std::int64_t pieces) {
  const OverlapLoss& problem = args.problem;
  const OverlapMath::Scoring scoring(problem);
  const std::int64_t groups = OverlapMath::groups(problem);
  const std::int64_t in_group = problem.samples / groups * pieces;
  const int width = sums_for_class(problem);
  const bool is_unscored = problem.reduction == Reduction::unscored;
  WideSums<3> totals = {};
  for (std::int64_t group = 0; group < groups; ++group) {
    for (int c = 0; c < problem.classes; ++c) {
      const OverlapMath::Row sums = total_of(partials + (c * groups + group) * in_group, in_group);
      for (float* to : {args.sums, is_unscored ? args.loss : nullptr}) {
        if (to != nullptr)
          std::copy_n(sums.value, width, to + width * (group * problem.classes + c));
      }
      const float loss = !scoring.has_loss(c) ? 0
                         : is_unscored        ? sums.value[OverlapMath::kShared]
                                              : scoring.loss(sums, c);
      totals.add(Sums<3>{{loss, width > 3 ? sums.value[OverlapMath::kEntropy] : 0,
                          sums.value[OverlapMath::kEntropyShare]}});
      if (problem.reduction == Reduction::none && scoring.has_loss(c))
        args.loss[scoring.index_of(group, c)] = loss;
    }
  }
  const Sums<3> rounded = totals.rounded();
  if (OverlapMath::reduces(problem)) {
    *args.loss =
        OverlapMath::reduced(problem.cross_entropy, OverlapMath::divisor(problem), rounded);
    if (problem.cross_entropy.is_added && args.sums != nullptr)
      args.sums[OverlapMath::kEntropyShare] = rounded.value[2];
  }
  return is_nan(rounded.value[0] + rounded.value[1]);
}

inline void overlap_loss_forward(const OverlapLossForward& args, const plan::CpuPlan& plan,
                                 ParallelFor parallel_for, std::byte* workspace) {
  const OverlapLoss& problem = args.problem;
  auto* partials = reinterpret_cast<OverlapMath::Row*>(workspace);
  std::atomic<bool> has_stray = false;
  for_each_loss_piece(
      problem, plan, parallel_for, [&](std::int64_t sample, std::int64_t piece, Range positions) {
        WideSums<3> totals[kMaxLossClasses];
        std::memset(totals, 0, problem.classes * sizeof(WideSums<3>));
        WideSums<2> entropy = {};
        for_each_loss_tile(
            problem, sample, positions, problem.cross_entropy.is_added, [&](LossTile& tile) {
              entropy.add(tile.entropy);
              if (tile.has_stray) has_stray.store(true, std::memory_order_relaxed);
              OverlapMath::with_sums_of(problem.overlap, [&](auto overlap) {
                for (int c = 0; c < problem.classes; ++c)
                  totals[c].add(sum_class<decltype(overlap)::value>(problem, tile, c));
              });
            });
        for (int c = 0; c < problem.classes; ++c) {
          partials[(c * problem.samples + sample) * plan.pieces + piece] = OverlapMath::row_of(
              problem, totals[c].rounded(), c == 0 ? entropy.rounded() : Sums<2>{});
        }
      });
  if (has_stray.load(std::memory_order_relaxed)) check_labels(problem);
  if (score_sums(args, partials, plan.pieces)) check_values(problem);
}

// Replaces the predictions with the gradient. What is left out gets 0, even if it is NaN.
inline void differentiate_tile(const OverlapLossBackward& args, const OverlapMath::Slopes* slopes,
                               LossTile& tile) {
  const int classes = args.problem.classes;
  const auto replace = [&](auto gradient) FOLDNORM_LAMBDA {
    for (int c = 0; c < classes; ++c) {
      tile.for_each_pair(c, [&, slope = slopes[c]](std::int64_t i, const Floats& p, const Floats& t,
                                                   const auto& left_out) FOLDNORM_LAMBDA {
        store(tile.row(c), DType::float32, i, Floats(gradient(slope, i, p, t, left_out)));
      });
    }
  };
  const Activation activation = args.by_target ? Activation::none : args.problem.activation;
  const bool has_entropy = args.problem.cross_entropy.is_added;
  const float entropy_gradient = OverlapMath::entropy_gradient(args);
  if (activation != Activation::softmax) {
    return replace([&](auto slope, auto, const Floats& p, const Floats& t,
                       const auto& left_out) FOLDNORM_LAMBDA {
      Floats gradient = args.by_target ? slope.by(t, p) : slope.by(p, t);
      if (activation == Activation::sigmoid) gradient *= p * (1 - p);
      if (has_entropy)
        gradient += EntropyMath::sigmoid_gradient(p, t, entropy_gradient, slope.entropy);
      return choose(left_out, Floats(0), gradient);
    });
  }

  // The cross entropy adds p times the sum of its pulls, less each class's own.
  float means[LossTile::kMostPositions] = {};
  for (int c = 0; c < classes; ++c) {
    tile.for_each_pair(c, [&, slope = slopes[c]](std::int64_t i, const Floats& p, const Floats& t,
                                                 const auto& left_out) FOLDNORM_LAMBDA {
      const Floats term =
          choose(left_out, Floats(0), Floats(p * slope.by(p, t) - slope.entropy * t));
      store(means, DType::float32, i, Floats(floats_at<Floats>(means, i) + term));
    });
  }
  replace([&](auto slope, std::int64_t i, const Floats& p, const Floats& t, const auto& left_out)
              FOLDNORM_LAMBDA {
                // An element that is left out still moves the others at its position.
                const auto mean = floats_at<Floats>(means, i);
                const Floats gradient = p * (choose(left_out, Floats(0), slope.by(p, t)) - mean) -
                                        choose(left_out, Floats(0), Floats(slope.entropy * t));
                return choose(left_out && mean == 0, Floats(0), gradient);
              });
}

inline void overlap_loss_backward(const OverlapLossBackward& args, const plan::CpuPlan& plan,
                                  ParallelFor parallel_for, std::byte* /*workspace*/) {
  const OverlapLoss& problem = args.problem;
  for_each_loss_piece(problem, plan, parallel_for,
                      [&](std::int64_t sample, std::int64_t, Range positions) {
                        OverlapMath::Slopes slopes[kMaxLossClasses];
                        for (int c = 0; c < problem.classes; ++c)
                          slopes[c] = OverlapMath::slopes(args, sample, c);
                        for_each_loss_tile(problem, sample, positions, false, [&](LossTile& tile) {
                          differentiate_tile(args, slopes, tile);
                          for (int c = 0; c < problem.classes; ++c)
                            write_run(args.gradient.data, args.gradient.dtype,
                                      tile.run_in(args.gradient, c), tile.row(c));
                        });
                      });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA

namespace foldnorm::cpu {

FOLDNORM_DEFINE_CPU_KERNEL(OverlapLossForward, overlap_loss_forward)
FOLDNORM_DEFINE_CPU_KERNEL(OverlapLossBackward, overlap_loss_backward)

}  // namespace foldnorm::cpu
