// The image norms between their passes over the elements: from sums to statistics, to each
// channel's terms, and to the parameters' gradients.
//
// A Device also has read(vector, index, value if absent) and write(vector, index, value).
#pragma once

#include "image_norm/formulas.h"

namespace foldnorm {

// As ChannelTerms has them. The statistics are one of these for each sample and group, and for the
// B formulas then the batch's mean and deviation for each channel. BatchNorm has only one for each
// channel.
struct alignas(8) GroupScale {
  float mean;
  float scale;
};

FOLDNORM_INLINE bool has_statistics(const ImageNorm& problem) {
  return problem.formula != ImageFormula::evo_norm_s || problem.spread != Spread::none;
}

FOLDNORM_INLINE bool is_planar(const ImageNorm& problem) {
  return problem.positions > 1 && problem.input.strides[2] == 1;
}

FOLDNORM_INLINE bool is_batch_norm(const ImageNorm& problem) {
  return problem.formula == ImageFormula::batch_norm;
}

// A BatchNorm whose statistics are given, and so do not pull on the input.
FOLDNORM_INLINE bool is_frozen(const ImageNorm& problem) {
  return is_batch_norm(problem) && !problem.training;
}

// Whether no sample can be finished before all have been seen.
FOLDNORM_INLINE bool joins_samples(const ImageNorm& problem) {
  return (has_batch_statistics(problem.formula) || is_batch_norm(problem)) && problem.training;
}

FOLDNORM_INLINE bool wants_parameter_gradients(const ImageNormBackward& args) {
  return args.grad_weight.data != nullptr || args.grad_bias.data != nullptr ||
         args.grad_v.data != nullptr || args.grad_input_bias.data != nullptr ||
         args.grad_scale.data != nullptr || args.grad_shift.data != nullptr;
}

// Whether the sums of whole groups are needed.
FOLDNORM_INLINE bool wants_pull(const ImageNormBackward& args) {
  return !is_frozen(args.problem) &&
         (args.grad_input.data != nullptr || args.grad_input_bias.data != nullptr);
}

// Whether the residual's gradient is stored without rounding, so that the input's can be made of
// it.
inline bool is_residual_gradient_exact(const ImageNormBackward& args) {
  const DType stored = args.grad_residual.dtype;
  return stored == DType::float32 ||
         (args.problem.gate == Gate::relu && stored == args.grad_output.dtype);
}

// What is then left to do, once that is written.
inline ImageNormBackward past_residual(ImageNormBackward args) {
  if (args.grad_residual.data == nullptr || !is_residual_gradient_exact(args)) return args;
  args.problem.gate = Gate::none;
  args.grad_output = as_const(args.grad_residual);
  args.output_or_residual = {};
  args.grad_residual = {};
  return args;
}

// One sample's row of a side or of its gradient. An absent one has no stride.
FOLDNORM_INLINE ConstVector in_sample(const ConstRows& side, std::int64_t sample) {
  return {static_cast<const char*>(side.data) + sample * side.stride * size_of(side.dtype),
          side.dtype};
}

FOLDNORM_INLINE Vector in_sample(const Rows& side, std::int64_t sample) {
  return {address(side, sample, 0), side.dtype};
}

// Args is ImageNormForward or ImageNormBackward.
template <class Family, class Device, class Args>
class ImageMath {
 public:
  static constexpr bool kMaximum = std::is_same_v<Family, Maximum>;
  static constexpr bool kForward = std::is_same_v<Args, ImageNormForward>;
  static constexpr bool kNormThenGate = std::is_base_of_v<NormThenGate, Family>;
  static constexpr bool kHasSides = std::is_same_v<Family, Conditioned>;
  static constexpr bool kUsesV = !kNormThenGate;
  static constexpr bool kUsesBias = kForward || kNormThenGate;
  using Terms = ChannelTerms<float>;

  explicit ImageMath(const Args& args)
      : args(args),
        first_channel_(args.problem.samples * args.problem.groups),
        batch_share_(inverse_of(args.problem.samples * args.problem.positions)),
        group_share_(
            is_batch_norm(args.problem)
                ? batch_share_
                : inverse_of(args.problem.channels / args.problem.groups * args.problem.positions)),
        batch_size_(static_cast<float>(args.problem.samples * args.problem.positions)),
        groups_in_sample_(is_batch_norm(args.problem) ? 0 : args.problem.groups),
        is_frozen_(is_frozen(args.problem)) {}

  // From a group to the same of the next sample. All samples share a BatchNorm's.
  [[nodiscard]] FOLDNORM_INLINE unsigned groups_in_sample() const {
    return kNormThenGate ? groups_in_sample_ : args.problem.groups;
  }

  // Groups are counted through all samples.
  [[nodiscard]] FOLDNORM_INLINE GroupScale saved(std::int64_t group) const {
    return is_scaled() ? statistics()[group] : GroupScale{0, 1};
  }

  // All but what depends on the group.
  [[nodiscard]] FOLDNORM_INLINE Terms parameters(int channel) const {
    return in_channel(
        {.weight = Device::read(args.problem.weight, channel, kNoWeight),
         .bias = kUsesBias ? Device::read(args.problem.bias, channel, kNoBias) : kNoBias,
         .v = kUsesV ? Device::read(args.problem.v, channel, 1) : 1},
        channel);
  }

  // The same from a weight, a bias and a v that have been read.
  [[nodiscard]] FOLDNORM_INLINE Terms in_channel(Terms terms, int channel) const {
    if constexpr (kMaximum) {
      if (args.problem.formula == ImageFormula::evo_norm_b2) terms.v = -1;
      terms.floor = floor_of(channel);
    }
    return terms;
  }

  [[nodiscard]] FOLDNORM_INLINE float input_bias(std::int64_t sample, int channel) const {
    return Device::read(in_sample(args.problem.input_bias, sample), channel, 0);
  }

  [[nodiscard]] FOLDNORM_INLINE float side_scale(std::int64_t sample, int channel) const {
    return Device::read(in_sample(args.problem.scale, sample), channel, 0);
  }

  // parameters(), with that sample's sides taken in.
  [[nodiscard]] FOLDNORM_INLINE Terms parameters(std::int64_t sample, int channel) const {
    if constexpr (!kHasSides) return parameters(channel);
    return with_sides(parameters(channel), input_bias(sample, channel), side_scale(sample, channel),
                      Device::read(in_sample(args.problem.shift, sample), channel, kNoBias));
  }

  static FOLDNORM_INLINE Terms with_sides(Terms terms, float input_bias, float scale, float shift) {
    terms.weight *= 1 + scale;
    terms.bias = multiply_add(terms.bias, 1 + scale, shift);
    terms.floor = input_bias;
    return terms;
  }

  static FOLDNORM_INLINE Moments with_input_bias(Moments moments, const Terms& terms) {
    if constexpr (kHasSides) moments.mean += terms.floor;
    return moments;
  }

  [[nodiscard]] FOLDNORM_INLINE Terms in_group(Terms terms, GroupScale group) const {
    terms.mean = kHasSides ? group.mean - terms.floor : group.mean;
    terms.scale = group.scale;
    terms.gain = kMaximum ? terms.weight : terms.weight * group.scale;
    if constexpr (!kUsesV) terms.v = args.problem.negative_slope;
    if constexpr (kMaximum) {
      // A comparison with NaN chooses the right side, so that must be NaN too.
      if (is_nan(terms.floor)) terms.scale = terms.floor;
      if (args.problem.formula == ImageFormula::evo_norm_b1) terms.v = terms.scale;
    }
    return terms;
  }

  [[nodiscard]] FOLDNORM_INLINE GroupScale scale_of(const Moments& group) const {
    const ImageNorm& problem = args.problem;
    const bool is_centered =
        kNormThenGate || (kMaximum ? problem.formula == ImageFormula::evo_norm_b0
                                   : problem.spread == Spread::deviation);
    float square = multiply_add(group.squared_deviations, group_share_, problem.eps);
    if (!is_centered) square = multiply_add(group.mean, group.mean, square);
    square = nan_if_infinite(square);
    return {is_centered ? group.mean : 0, kMaximum ? square_root(square) : inverse_sqrt(square)};
  }

  FOLDNORM_INLINE void save(std::int64_t group, GroupScale scale) const {
    statistics()[group] = scale;
    // The backward pass may come after running_var has changed.
    if (kMaximum && !args.problem.training && group < args.problem.channels)
      statistics()[first_channel_ + group] = {0, floor_of(static_cast<int>(group))};
  }

  FOLDNORM_INLINE void save_batch(int channel, const Moments& batch) const {
    if constexpr (kMaximum) {
      const float variance = nan_if_infinite(batch.squared_deviations * batch_share_);
      statistics()[first_channel_ + channel] = {batch.mean,
                                                square_root(variance + args.problem.eps)};
    } else {
      statistics()[channel] = scale_of(batch);
    }
    if (batch_size_ < 2) return;
    move(args.running_mean, channel, batch.mean);
    move(args.running_var, channel, batch.squared_deviations / (batch_size_ - 1));
  }

  // For a frozen BatchNorm. Its backward pass may come after the running statistics have changed.
  FOLDNORM_INLINE void save_running(int channel) const {
    statistics()[channel] = {running(args.running_mean, channel),
                             inverse_sqrt(running(args.running_var, channel) + args.problem.eps)};
  }

  // Adds the pull of the statistics. `batch` matters only if the samples are joined.
  [[nodiscard]] FOLDNORM_INLINE Terms pulled(Terms terms, int channel, const Sums<4>& group,
                                             const Sums<4>& batch) const {
    if constexpr (kMaximum) {
      const float inverse = Device::inverse(terms.scale);
      terms.slope = -terms.weight * group.value[3] * group_share_ * inverse * inverse;
      if (args.problem.training) {
        const float of_batch =
            -terms.weight * batch.value[1] * batch_share_ * Device::inverse(terms.floor);
        // Two pulls, each about its own mean. The stronger may be huge where x barely differs from
        // its mean, and would cancel about the other's.
        const float batch_mean = statistics()[first_channel_ + channel].mean;
        const bool is_batch_stronger = fabsf(of_batch) > fabsf(terms.slope);
        terms.shift = (is_batch_stronger ? -terms.slope : of_batch) * (terms.mean - batch_mean);
        terms.slope += of_batch;
        if (is_batch_stronger) terms.mean = batch_mean;
      }
    } else if (kNormThenGate ? !is_frozen_ : is_scaled()) {
      const float share = -terms.scale * group_share_;
      terms.slope = group.value[3] * terms.scale * share;
      if constexpr (kNormThenGate) terms.shift = group.value[2] * share;
    }
    return terms;
  }

  FOLDNORM_INLINE void write_parameter_gradients(int channel, const Sums<4>& batch) const {
    float by_weight = batch.value[1];
    float by_v = batch.value[2];
    if constexpr (kMaximum) {
      const Terms terms = parameters(channel);
      by_weight = multiply_add(by_weight, terms.floor, multiply_add(by_v, terms.v, batch.value[3]));
      by_v *= -terms.weight;
    }
    Device::write(args.grad_bias, channel, batch.value[0]);
    Device::write(args.grad_weight, channel, by_weight);
    Device::write(args.grad_v, channel, by_v);
  }

  Args args;

 private:
  [[nodiscard]] FOLDNORM_INLINE bool is_scaled() const {
    return !std::is_same_v<Family, GateThenScale> || args.problem.spread != Spread::none;
  }

  [[nodiscard]] FOLDNORM_INLINE auto* statistics() const {
    return reinterpret_cast<std::conditional_t<kForward, GroupScale, const GroupScale>*>(
        args.statistics);
  }

  static FOLDNORM_INLINE float running(const Vector& statistic, int channel) {
    return Device::read(ConstVector{statistic.data, statistic.dtype}, channel, 1);
  }

  FOLDNORM_INLINE void move(const Vector& statistic, int channel, float found) const {
    Device::write(
        statistic, channel,
        multiply_add(running(statistic, channel), 1 - args.momentum, found * args.momentum));
  }

  [[nodiscard]] FOLDNORM_INLINE float floor_of(int channel) const {
    if constexpr (kForward) {
      if (!args.problem.training)
        return square_root(running(args.running_var, channel) + args.problem.eps);
    }
    return statistics()[first_channel_ + channel].scale;
  }

  std::int64_t first_channel_;  // among the statistics
  float batch_share_;           // of one element
  float group_share_;
  float batch_size_;
  unsigned groups_in_sample_;
  bool is_frozen_;
};

}  // namespace foldnorm
