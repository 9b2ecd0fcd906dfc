// From the columns' sums over each set of conditioned rows to the gradients of its sides.
#pragma once

#include "row_norm/conditioning.h"

namespace foldnorm {

FOLDNORM_INLINE bool is_of_all_sets(const ConditionedNormBackward& args, const Volume& parameter) {
  return is_there(parameter) && parameter.strides[0] == 0 && args.problem.rows[0] > 1;
}

FOLDNORM_INLINE bool wants_gradients_of_all_sets(const ConditionedNormBackward& args) {
  return is_of_all_sets(args, args.grad_weight) || is_of_all_sets(args, args.grad_bias);
}

FOLDNORM_INLINE bool wants_gradients_of_each_set(const ConditionedNormBackward& args) {
  const auto is_own = [&](const Volume& each) {
    return is_there(each) && !is_of_all_sets(args, each);
  };
  const auto is_summed = [](const Volume& each) { return is_there(each) && !varies_in_set(each); };
  return is_own(args.grad_weight) || is_own(args.grad_bias) || is_summed(args.grad_scale) ||
         is_summed(args.grad_shift) ||
         (args.problem.conditioning == Conditioning::modulation && is_summed(args.grad_gate));
}

// On the CPU, from one of a slab's sums to the next: whole vectors of any instruction set.
constexpr std::int64_t set_sums_pitch(std::int64_t width) { return round_up(width, 16); }

template <class Device, int kSums>
struct SetGradients {
  ConditionedNormBackward args;

  // A set's part of the weight's and the bias's gradients.
  [[nodiscard]] FOLDNORM_INLINE Sums<kSums> scaled(std::int64_t set, int column,
                                                   Sums<kSums> sums) const {
    if (modulates_each_row(args)) return sums;
    const float factor = 1 + read(args.problem.scale, set, column, 0);
    for (float& sum : sums.value) sum *= factor;
    return sums;
  }

  FOLDNORM_INLINE void write_of_set(std::int64_t set, int column, const Sums<kSums>& sums) const {
    write_parameters(false, set, column, scaled(set, column, sums));
    if constexpr (kSums > kSumOfG) {
      const ConditionedNorm& problem = args.problem;
      const float gain = read(problem.weight, set, column, kNoWeight) + offset_of_weight(problem);
      const float bias = read(problem.bias, set, column, 0);
      write(args.grad_scale, set, column, multiply_add(gain, sums[kSumOfGz], bias * sums[kSumOfG]));
      write(args.grad_shift, set, column, sums[kSumOfG]);
    }
    if constexpr (kSums > kSumForGate) write(args.grad_gate, set, column, sums[kSumForGate]);
  }

  // From the total of all sets' scaled() sums.
  FOLDNORM_INLINE void write_of_all_sets(int column, const Sums<kSums>& sums) const {
    write_parameters(true, 0, column, sums);
  }

 private:
  FOLDNORM_INLINE void write_parameters(bool of_all, std::int64_t set, int column,
                                        const Sums<kSums>& sums) const {
    if (is_of_all_sets(args, args.grad_weight) == of_all)
      write(args.grad_weight, set, column, sums[kSumOfGz]);
    if constexpr (kSums > kSumOfG) {
      if (is_of_all_sets(args, args.grad_bias) == of_all)
        write(args.grad_bias, set, column, sums[kSumOfG]);
    }
  }

  static FOLDNORM_INLINE float read(const ConstVolume& side, std::int64_t set, int column,
                                    float absent) {
    const std::int64_t first = set * side.strides[0] * size_of(side.dtype);
    return Device::read({static_cast<const char*>(side.data) + first, side.dtype}, column, absent);
  }

  static FOLDNORM_INLINE void write(const Volume& gradient, std::int64_t set, int column,
                                    float value) {
    if (varies_in_set(gradient)) return;
    const std::int64_t first = set * gradient.strides[0] * size_of(gradient.dtype);
    Device::write({static_cast<char*>(gradient.data) + first, gradient.dtype}, column, value);
  }
};

}  // namespace foldnorm
