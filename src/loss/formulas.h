// The maths of the Tanimoto and Dice losses. V is a float or a CPU vector of floats.
//
// Each loss is mismatch / (k * shared + mismatch + eps), where k is 2 for Dice and 1 for Tanimoto.
// For probabilities no term of those sums is negative, so a small loss does not cancel. Another eps
// below the fraction adds its gap to the mismatch.
#pragma once

#include "common/statistics.h"
#include "loss/entropy.h"
#include "loss/target.h"

namespace foldnorm {

struct OverlapMath {
  template <class V = float>
  using Statistic = Sums<3, V>;
  static constexpr int kShared = 0;    // Σpt
  static constexpr int kMismatch = 1;  // Σ(p − t)², or for plain Dice Σ(p + t − 2pt)
  static constexpr int kNeither = 2;   // Σ(1 − p)(1 − t), for the complement

  // A class's row of sums. With cross entropy, which has no complement, the last two are its.
  using Row = Sums<4>;
  static constexpr int kEntropy = 2;
  static constexpr int kEntropyShare = 3;

  // Gives NaN for a value that is none, which spoils the loss of its class.
  template <class Device, class V>
  static FOLDNORM_INLINE V as_probability(const V& value) {
    return Device::select(Device::magnitude(value - 0.5F) <= kMostFromHalf, value, V(NAN));
  }

  // The gradient by p is own * p + other * t + constant, and that by t has the two exchanged.
  struct Slopes {
    float own;
    float other;
    float constant;
    float entropy;  // the gradient of the summed cross entropy, times the class's weight

    template <class V>
    [[nodiscard]] FOLDNORM_INLINE V by(const V& varied, const V& fixed) const {
      return multiply_add<V>(varied, own, multiply_add<V>(fixed, other, constant));
    }
  };

  // Calls body(tag), where decltype(tag)::value is an Overlap with the same sums.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Body>
  static FOLDNORM_INLINE void with_sums_of(Overlap overlap, Body&& body) {
    if (overlap == Overlap::dice) {
      body(std::integral_constant<Overlap, Overlap::dice>{});
    } else if (overlap == Overlap::tanimoto_with_complement) {
      body(std::integral_constant<Overlap, Overlap::tanimoto_with_complement>{});
    } else if (overlap == Overlap::plain_sums) {
      body(std::integral_constant<Overlap, Overlap::plain_sums>{});
    } else {
      body(std::integral_constant<Overlap, Overlap::tanimoto>{});
    }
  }

  template <Overlap kOverlap, class V>
  static FOLDNORM_INLINE void add(Statistic<V>& sums, const V& p, const V& t) {
    V* sum = sums.value;
    sum[kShared] = multiply_add(p, t, sum[kShared]);
    if constexpr (kOverlap == Overlap::plain_sums) {
      sum[1] += p;
      sum[2] += t;
    } else if constexpr (kOverlap == Overlap::dice) {
      sum[kMismatch] += multiply_add<V>(p, multiply_add<V>(t, -2.0F, 1.0F), t);
    } else {
      const V gap = p - t;
      sum[kMismatch] = multiply_add(gap, gap, sum[kMismatch]);
    }
    if constexpr (kOverlap == Overlap::tanimoto_with_complement)
      sum[kNeither] = multiply_add<V>(1.0F - p, 1.0F - t, sum[kNeither]);
  }

  // A kernel counts the elements of a dense target, and here they get their shares.
  static FOLDNORM_INLINE Row row_of(const OverlapLoss& problem, const Statistic<>& sums,
                                    const EntropyMath::Statistic& entropy) {
    Row row = {{sums.value[0], sums.value[1], sums.value[2]}};
    if (!problem.cross_entropy.is_added) return row;
    const bool is_shared_out =
        problem.activation == Activation::softmax && !problem.target.is_labels;
    row.value[kEntropy] = entropy.value[0];
    row.value[kEntropyShare] =
        entropy.value[1] / static_cast<float>(is_shared_out ? problem.classes : 1);
    return row;
  }

  // Sums have a row for each class of each *group*: a sample, or the whole batch.
  static FOLDNORM_INLINE std::int64_t groups(const OverlapLoss& problem) {
    return problem.batch ? 1 : problem.samples;
  }

  // From the gradients of a row's sums.
  static FOLDNORM_INLINE Slopes slopes_from(Overlap overlap, float by_shared, float by_mismatch,
                                            float by_neither) {
    const float other = by_shared + by_neither - 2 * by_mismatch;
    if (overlap == Overlap::dice) return {0, other, by_mismatch};
    return {2 * by_mismatch, other, -by_neither};
  }

  // What turns a row's sums into its loss.
  class Scoring {
   public:
    FOLDNORM_INLINE explicit Scoring(const OverlapLoss& problem)
        : weight_(problem.weight),
          eps_(problem.eps),
          eps_gap_(problem.eps_gap),
          classes_(problem.classes),
          first_class_(problem.include_background ? 0 : 1),
          overlap_(problem.overlap) {}

    [[nodiscard]] FOLDNORM_INLINE int classes() const { return classes_; }
    [[nodiscard]] FOLDNORM_INLINE bool has_loss(int c) const { return c >= first_class_; }

    // Among the unreduced losses.
    [[nodiscard]] FOLDNORM_INLINE std::int64_t index_of(std::int64_t group, int c) const {
      return group * (classes_ - first_class_) + c - first_class_;
    }

    [[nodiscard]] FOLDNORM_INLINE float loss(const Row& sums, int c) const {
      const float mismatch = sums.value[kMismatch] + eps_gap_;
      float total = mismatch / (agreement(sums, kShared) + mismatch);
      if (has_complement()) total += mismatch / (agreement(sums, kNeither) + mismatch);
      return total * factor(c);
    }

    [[nodiscard]] FOLDNORM_INLINE Slopes slopes(const Row& sums, int c, float grad) const {
      const float mismatch = sums.value[kMismatch] + eps_gap_;
      float by_mismatch = 0;
      const auto by = [&](int sum) {
        const float below = agreement(sums, sum) + mismatch;
        const float scale = grad * factor(c) / below;
        by_mismatch += scale * (agreement(sums, sum) / below);
        return -shared_factor() * scale * (mismatch / below);
      };
      const float by_shared = by(kShared);
      const float by_neither = has_complement() ? by(kNeither) : 0.0F;
      return slopes_from(overlap_, by_shared, by_mismatch, by_neither);
    }

   private:
    [[nodiscard]] FOLDNORM_INLINE bool has_complement() const {
      return overlap_ == Overlap::tanimoto_with_complement;
    }
    [[nodiscard]] FOLDNORM_INLINE float shared_factor() const {
      return overlap_ == Overlap::dice || overlap_ == Overlap::squared_dice ? 2 : 1;
    }
    [[nodiscard]] FOLDNORM_INLINE float agreement(const Row& sums, int sum) const {
      return shared_factor() * sums.value[sum] + eps_;
    }
    [[nodiscard]] FOLDNORM_INLINE float factor(int c) const {
      const float weight = weight_ != nullptr ? weight_[c - first_class_] : 1.0F;
      return (weight < 0 ? NAN : weight) * (has_complement() ? 0.5F : 1.0F);
    }

    const float* weight_;
    float eps_;
    float eps_gap_;
    int classes_;
    int first_class_;
    Overlap overlap_;
  };

  static FOLDNORM_INLINE bool reduces(const OverlapLoss& problem) {
    return problem.reduction == Reduction::mean || problem.reduction == Reduction::sum;
  }

  // What the sum of the losses is divided by.
  static FOLDNORM_INLINE float divisor(const OverlapLoss& problem) {
    if (problem.reduction != Reduction::mean) return 1;
    return static_cast<float>(groups(problem) *
                              (problem.classes - (problem.include_background ? 0 : 1)));
  }

  // From the total of the losses, of the cross entropy, and of its shares.
  static FOLDNORM_INLINE float reduced(const CrossEntropy& entropy, float divisor,
                                       const Sums<3>& totals) {
    const float overlap = totals.value[0] / divisor;
    if (!entropy.is_added) return overlap;
    return entropy.overlap_weight * overlap +
           entropy.weight * totals.value[1] * EntropyMath::inverse_of(totals.value[2]);
  }

  // The gradient of the summed cross entropy. A scored pass leaves the total share in the first
  // row.
  static FOLDNORM_INLINE float entropy_gradient(const OverlapLossBackward& args) {
    const CrossEntropy& entropy = args.problem.cross_entropy;
    if (!entropy.is_added) return 0;
    if (args.problem.reduction == Reduction::unscored) return args.grad_loss[kEntropy];
    return *args.grad_loss * entropy.weight * EntropyMath::inverse_of(args.sums[kEntropyShare]);
  }

  static FOLDNORM_INLINE Slopes slopes(const OverlapLossBackward& args, std::int64_t sample,
                                       int c) {
    Slopes found = overlap_slopes(args, args.problem.batch ? 0 : sample, c);
    found.entropy = entropy_gradient(args) * EntropyMath::weight_of(args.problem, c);
    return found;
  }

 private:
  static FOLDNORM_INLINE Slopes overlap_slopes(const OverlapLossBackward& args, std::int64_t group,
                                               int c) {
    const OverlapLoss& problem = args.problem;
    const std::int64_t row = sums_for_class(problem) * (group * problem.classes + c);
    if (problem.reduction == Reduction::unscored) {
      const float* grad = args.grad_loss + row;
      if (problem.overlap == Overlap::plain_sums) return {0, grad[0], grad[args.by_target ? 2 : 1]};
      const bool has_neither = problem.overlap == Overlap::tanimoto_with_complement;
      return slopes_from(problem.overlap, grad[kShared], grad[kMismatch],
                         has_neither ? grad[kNeither] : 0);
    }
    const Scoring scoring(problem);
    if (!scoring.has_loss(c)) return {};
    const float* sums = args.sums + row;
    float grad =
        args.grad_loss[problem.reduction == Reduction::none ? scoring.index_of(group, c) : 0];
    if (problem.cross_entropy.is_added) grad *= problem.cross_entropy.overlap_weight;
    return scoring.slopes({{sums[0], sums[1], sums[2]}}, c, grad / divisor(problem));
  }
};

}  // namespace foldnorm
