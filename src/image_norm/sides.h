// The gradients of an image norm's sides, and of the parameters beside them, from the sums of each
// instance.
#pragma once

#include "image_norm/terms.h"

namespace foldnorm {

FOLDNORM_INLINE bool is_for_each_sample(const Rows& gradient) {
  return gradient.data != nullptr && gradient.stride != 0;
}

FOLDNORM_INLINE bool wants_gradients_for_each_sample(const ImageNormBackward& args) {
  return is_for_each_sample(args.grad_input_bias) || is_for_each_sample(args.grad_scale) ||
         is_for_each_sample(args.grad_shift);
}

// Sums go from Conditioned's to `shares`: Σg and Σg · z, perhaps weighted, the gradient of the
// input's bias, and the shift's. Those can be added up over an instance's pieces or over a channel.
template <class Device>
struct SideGradients {
  ImageMath<Conditioned, Device, ImageNormBackward> math;

  // `group` is its group's total, and one of an instance's pieces is its first.
  [[nodiscard]] FOLDNORM_INLINE Sums<4> shares(std::int64_t sample, int channel, const Sums<4>& own,
                                               const Sums<4>& group, bool is_first_piece,
                                               bool is_for_channel) const {
    const ImageNorm& problem = math.args.problem;
    float by_input_bias = 0;
    if (math.args.grad_input_bias.data != nullptr) {
      const auto terms = math.pulled(
          math.in_group(math.parameters(sample, channel), math.saved(group_of(sample, channel))),
          channel, group, {});
      const float positions = is_first_piece ? static_cast<float>(problem.positions) : 0;
      by_input_bias = multiply_add(own[0], terms.gain,
                                   multiply_add(own[2], terms.slope, positions * terms.shift));
    }
    // A scale for all samples comes in after their sum, since its own gradient needs that without.
    const float factor =
        is_for_channel && problem.scale.stride != 0 ? 1 + math.side_scale(sample, channel) : 1;
    return {{own[0] * factor, own[1] * factor, by_input_bias, own[0]}};
  }

  [[nodiscard]] FOLDNORM_INLINE std::int64_t group_of(std::int64_t sample, int channel) const {
    const ImageNorm& problem = math.args.problem;
    return sample * math.groups_in_sample() + channel / (problem.channels / problem.groups);
  }

  FOLDNORM_INLINE void write_instance(std::int64_t sample, int channel,
                                      const Sums<4>& shares) const {
    write_sides(channel, shares, [&](const Rows& gradient) {
      return gradient.stride != 0 ? in_sample(gradient, sample) : Vector{};
    });
  }

  FOLDNORM_INLINE void write_channel(int channel, const Sums<4>& shares) const {
    write_sides(channel, shares, [](const Rows& gradient) {
      return gradient.stride == 0 ? in_sample(gradient, 0) : Vector{};
    });
    const float factor = math.args.problem.scale.stride == 0 ? 1 + math.side_scale(0, channel) : 1;
    math.write_parameter_gradients(channel, {{shares[0] * factor, shares[1] * factor}});
  }

 private:
  template <class RowOf>
  FOLDNORM_INLINE void write_sides(int channel, const Sums<4>& shares, RowOf row_of) const {
    const auto terms = math.parameters(channel);
    Device::write(row_of(math.args.grad_scale), channel,
                  multiply_add(terms.weight, shares[1], terms.bias * shares[0]));
    Device::write(row_of(math.args.grad_input_bias), channel, shares[2]);
    Device::write(row_of(math.args.grad_shift), channel, shares[3]);
  }
};

}  // namespace foldnorm
