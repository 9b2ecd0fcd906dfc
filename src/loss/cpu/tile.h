// Some positions of one sample, as floats with a row for each class, whatever their layout was.
#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/runs.h"
#include "common/cpu/wide.h"
#include "loss/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

class LossTile {
 public:
  // A whole number of vectors, and as many as leave the tile in L1.
  static FOLDNORM_INLINE std::int64_t most_positions(int classes) {
    const std::int64_t fitting = kElements / 2 / classes / kLeastPositions * kLeastPositions;
    return fitting < kLeastPositions  ? kLeastPositions
           : fitting > kMostPositions ? kMostPositions
                                      : fitting;
  }

  FOLDNORM_INLINE LossTile(const OverlapLoss& problem, const LabelCodes& codes, std::int64_t sample,
                           Range positions, bool sums_entropy)
      : problem_(problem),
        codes_(codes),
        sample_(sample),
        positions_(positions),
        pitch_(round_up(positions.size(), kLanes)) {
    for (int c = 0; c < problem.classes; ++c) {
      store(row(c), DType::float32, pitch_ - kLanes, Floats(0));
      read_run(problem.input.data, problem.input.dtype, run_in(problem.input, c), row(c));
    }
    for (std::int64_t i = 0; i < pitch_; ++i) labels_[i] = i < positions.size() ? 0 : kLeftOut;
    if (problem.target.is_labels) read_labels();
    if (sums_entropy) entropy = entropy_of_logits();
    activate();
  }

  // The predictions at first, and the caller's to change.
  FOLDNORM_INLINE float* row(int c) { return values_ + c * pitch_; }

  // Calls body(i) for the start of each vector in a row.
  template <class Body>
  FOLDNORM_INLINE void for_each_vector(Body body) const {
    for (std::int64_t i = 0; i < pitch_; i += kLanes) body(i);
  }

  // Calls body(i, p, t, the lanes that are left out) likewise.
  template <class Body>
  FOLDNORM_INLINE void for_each_pair(int c, Body body) {
    const bool is_labels = problem_.target.is_labels;
    if (!is_labels) read_target(c);
    const float ignored = codes_.ignored_value;
    for_each_vector([&](std::int64_t i) FOLDNORM_LAMBDA {
      const auto label = floats_at<Floats>(labels_, i);
      Floats t = choose(label == static_cast<float>(c), Floats(1), Floats(0));
      auto left_out = label == kLeftOut;
      if (!is_labels) {
        t = floats_at<Floats>(target_, i);
        left_out = left_out || t == ignored;
      }
      body(i, floats_at<Floats>(row(c), i), t, left_out);
    });
  }

  template <class AnyVolume>
  [[nodiscard]] FOLDNORM_INLINE Run run_in(const AnyVolume& volume, int c) const {
    return {index_in(volume, sample_, c, positions_.begin), volume.strides[2], positions_.size()};
  }

  static constexpr std::int64_t kMostPositions = 256;
  bool has_stray = false;  // a label that is neither a class nor ignored
  EntropyMath::Statistic entropy = {};

 private:
  static constexpr std::int64_t kLeastPositions = 16;
  static constexpr std::int64_t kElements = kLeastPositions * kMaxLossClasses;
  static constexpr float kLeftOut = -1;

  FOLDNORM_INLINE Floats largest_at(std::int64_t i) {
    auto most = floats_at<Floats>(row(0), i);
    for (int c = 1; c < problem_.classes; ++c) most = stdx::max(most, floats_at<Floats>(row(c), i));
    return most;
  }

  EntropyMath::Statistic entropy_of_logits() {
    const bool is_softmax = problem_.activation == Activation::softmax;
    alignas(64) float largest[kMostPositions];
    alignas(64) float log_totals[kMostPositions];
    for (std::int64_t i = 0; i < pitch_ && is_softmax; i += kLanes) {
      const Floats most = largest_at(i);
      Floats total = 0;
      for (int c = 0; c < problem_.classes; ++c)
        total += Cpu::exp_of_negative(floats_at<Floats>(row(c), i) - most);
      store(largest, DType::float32, i, most);
      store(log_totals, DType::float32, i, Floats(stdx::log(total)));
    }
    WideSums<2> totals = {};
    for (int c = 0; c < problem_.classes; ++c) {
      const float weight = EntropyMath::weight_of(problem_, c);
      const bool is_shared_by_weight = is_softmax && problem_.target.is_labels;
      Floats sum = 0;
      Floats shares = 0;
      for_each_pair(c, [&](std::int64_t i, const Floats& logit, const Floats& given,
                           const auto& left_out) FOLDNORM_LAMBDA {
        const Floats t = OverlapMath::as_probability<Cpu>(given);
        const Floats term = is_softmax ? EntropyMath::of_softmax<Cpu, Floats>(
                                             logit, t * weight, floats_at<Floats>(largest, i),
                                             floats_at<Floats>(log_totals, i))
                                       : EntropyMath::of_sigmoid<Cpu>(logit, t, weight);
        sum += choose(left_out, Floats(0), term);
        shares += choose(left_out, Floats(0), is_shared_by_weight ? Floats(t * weight) : Floats(1));
      });
      totals.add(Sums<2>{{stdx::reduce(sum), stdx::reduce(shares)}});
    }
    return totals.rounded();
  }

  void activate() {
    const int classes = problem_.classes;
    if (problem_.activation == Activation::sigmoid) {
      for (std::int64_t i = 0; i < classes * pitch_; i += kLanes) {
        const auto x = floats_at<Floats>(values_, i);
        store(values_, DType::float32, i, Cpu::sigmoid(x));
      }
    } else if (problem_.activation == Activation::softmax) {
      for_each_vector([&](std::int64_t i) FOLDNORM_LAMBDA {
        const auto at = [&](int c) FOLDNORM_LAMBDA { return floats_at<Floats>(row(c), i); };
        const Floats most = largest_at(i);
        Floats total = 0;
        for (int c = 0; c < classes; ++c) {
          const Floats power = Cpu::exp_of_negative(at(c) - most);
          store(row(c), DType::float32, i, power);
          total += power;
        }
        const Floats inverse = 1 / total;
        for (int c = 0; c < classes; ++c) store(row(c), DType::float32, i, Floats(at(c) * inverse));
      });
    }
  }

  void read_labels() {
    const Run run = run_in(problem_.target, 0);
    with_integer(
        codes_.are_floats ? TargetType::int32 : problem_.target.type,
        [&](auto type) FOLDNORM_LAMBDA {
          const auto* from =
              static_cast<const char*>(problem_.target.data) + run.first * sizeof(type);
          for (std::int64_t i = 0; i < run.count; ++i) {
            std::make_unsigned_t<decltype(type)> stored = 0;
            std::memcpy(&stored, from + i * sizeof(type), sizeof(type));
            const std::uint64_t bits = codes_.are_floats ? LabelCodes::of_float(stored) : stored;
            const bool is_ignored = codes_.is_ignored(bits);
            has_stray |= !is_ignored && !codes_.is_class(bits);
            labels_[i] = is_ignored ? kLeftOut : static_cast<float>(static_cast<int>(bits));
          }
        });
  }

  void read_target(int c) {
    const LossTarget& target = problem_.target;
    const Run run = run_in(target, c);
    store(target_, DType::float32, pitch_ - kLanes, Floats(0));
    if (is_floating(target.type))
      return read_run(target.data, static_cast<DType>(target.type), run, target_);
    with_integer(target.type, [&](auto type) FOLDNORM_LAMBDA {
      const auto* from = static_cast<const decltype(type)*>(target.data) + run.first;
      for (std::int64_t i = 0; i < run.count; ++i)
        target_[i] = static_cast<float>(from[i * run.stride]);
    });
  }

  const OverlapLoss& problem_;
  const LabelCodes& codes_;
  std::int64_t sample_;
  Range positions_;
  std::int64_t pitch_;
  alignas(64) float values_[kElements];
  alignas(64) float labels_[kMostPositions];  // 0 for a dense target
  alignas(64) float target_[kMostPositions];  // one class of a dense target
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
