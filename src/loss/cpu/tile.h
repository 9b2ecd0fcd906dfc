// Some positions of one sample, as floats with a row for each class, whatever their layout was.
#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/runs.h"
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
                           Range positions)
      : problem_(problem),
        codes_(codes),
        sample_(sample),
        positions_(positions),
        pitch_(round_up(positions.size(), kLanes)) {
    for (int c = 0; c < problem.classes; ++c) {
      store(row(c), DType::float32, pitch_ - kLanes, Floats(0));
      read_run(problem.input.data, problem.input.dtype, run_in(problem.input, c), row(c));
    }
    activate();
    for (std::int64_t i = 0; i < pitch_; ++i) labels_[i] = i < positions.size() ? 0 : kLeftOut;
    if (problem.target.is_labels) read_labels();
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

 private:
  static constexpr std::int64_t kLeastPositions = 16;
  static constexpr std::int64_t kElements = kLeastPositions * kMaxLossClasses;
  static constexpr float kLeftOut = -1;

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
        Floats most = at(0);
        for (int c = 1; c < classes; ++c) most = stdx::max(most, at(c));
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
    with_integer(problem_.target.type, [&](auto type) FOLDNORM_LAMBDA {
      const auto* bits =
          static_cast<const std::make_unsigned_t<decltype(type)>*>(problem_.target.data) +
          run.first;
      for (std::int64_t i = 0; i < run.count; ++i) {
        const bool is_ignored = codes_.is_ignored(bits[i]);
        has_stray |= !is_ignored && !codes_.is_class(bits[i]);
        labels_[i] = is_ignored ? kLeftOut : static_cast<float>(static_cast<int>(bits[i]));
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
