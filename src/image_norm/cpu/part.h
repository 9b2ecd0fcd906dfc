// Folds and maps some channels and positions of one sample. A vector has neighbouring positions of
// one channel if the positions are adjacent, and neighbouring channels otherwise.
#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/patches.h"
#include "image_norm/terms.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// The terms of up to kCpuLayer channels, field by field.
class StripTerms {
 public:
  FOLDNORM_INLINE void set(std::int64_t channel, const ChannelTerms<float>& terms) {
    const auto parts = std::bit_cast<std::array<float, kFields>>(terms);
#pragma GCC unroll 16
    for (int field = 0; field < kFields; ++field) fields_[field][channel] = parts[field];
  }

  template <class V>
  [[nodiscard]] FOLDNORM_INLINE ChannelTerms<V> of_one(std::int64_t channel) const {
    return gathered<V>([&](const float* field) FOLDNORM_LAMBDA { return V(field[channel]); });
  }

  [[nodiscard]] FOLDNORM_INLINE ChannelTerms<Floats> of_lanes(std::int64_t first) const {
    return gathered<Floats>([&](const float* field)
                                FOLDNORM_LAMBDA { return vector_at(field + first); });
  }

 private:
  static constexpr int kFields = sizeof(ChannelTerms<float>) / sizeof(float);

  template <class V, class Get>
  [[nodiscard]] FOLDNORM_INLINE ChannelTerms<V> gathered(Get get) const {
    return [&]<int... kField>(std::integer_sequence<int, kField...>) FOLDNORM_LAMBDA {
      return ChannelTerms<V>{get(fields_[kField])...};
    }(std::make_integer_sequence<int, kFields>());
  }

  float fields_[kFields][kCpuLayer];
};

// Its callbacks take a channel and that channel's group in the sample.
template <class Family>
class ImagePart {
 public:
  FOLDNORM_INLINE ImagePart(const ImageNorm& problem, std::int64_t sample, Range channels,
                            Range positions)
      : problem_(problem),
        sample_(sample),
        channels_(channels),
        positions_(positions),
        is_planar_(is_planar(problem)) {}

  // Calls take(channel, group, moments), perhaps several times for each.
  template <class Take>
  void fold_moments(Take take) const {
    const Sheet input = sheet(problem_.input);
    if (is_planar_) {
      return for_each_channel(channels_, [&](int c, int group) {
        for_each_part(positions_, plan::kCpuTile,
                      [&](Range some) { take(c, group, moments_of(input, input.run(c, some))); });
      });
    }
    for_each_part(channels_, kCpuLayer, [&](Range strip) {
      for_each_part(positions_, stretch(), [&](Range some) {
        const ColumnMoments moments(input, {some, strip});
        for_each_channel(strip,
                         [&](int c, int group) { take(c, group, moments[c - strip.begin]); });
      });
    });
  }

  // Calls take(channel, group, completed sums), perhaps several times for each. It also writes the
  // residual's gradient.
  template <class TermsOf, class Take>
  void fold_gradient(const ImageNormBackward& args, TermsOf terms_of, Take take) const {
    for_each_strip(terms_of, [&](Range strip, const StripTerms& terms) {
      for_each_part(positions_, stretch(), [&](Range some) {
        StripSums sums;
        for (auto& each : sums)
          std::memset(each, 0, round_up(strip.size(), kLanes) * sizeof(float));
        with_gate(typename Family::Gates{}, own_gate(args), [&](auto gate) {
          add_gradient<decltype(gate)::value>(args, strip, some, terms, sums);
        });
        for_each_channel(strip, [&](int c, int group) FOLDNORM_LAMBDA {
          const std::int64_t i = c - strip.begin;
          take(c, group,
               Family::completed({{sums[0][i], sums[1][i], sums[2][i], sums[3][i]}},
                                 terms.of_one<float>(i), problem_.formula));
        });
      });
    });
  }

  // Writes the output, or the input's gradient.
  template <class Args, class TermsOf>
  void map(const Args& args, TermsOf terms_of) const {
    for_each_strip(terms_of, [&](Range strip, const StripTerms& terms) {
      with_gate(typename Family::Gates{}, own_gate(args),
                [&](auto gate) { map_strip<decltype(gate)::value>(args, strip, terms); });
    });
  }

 private:
  using StripSums = float[4][kCpuLayer];
  static constexpr bool kTakesResidual = std::is_same_v<Family, NormThenGate>;

  // Backward, the gate after a residual is passed in a step of its own.
  static FOLDNORM_INLINE Gate own_gate(const ImageNormForward& args) { return args.problem.gate; }
  static FOLDNORM_INLINE Gate own_gate(const ImageNormBackward& args) {
    return args.grad_residual.data != nullptr ? Gate::none : args.problem.gate;
  }

  // Only a plain norm, or one with ReLU, does so little that a branch on each dtype would show.
  template <Gate kGate>
  static constexpr bool kIsLight =
      std::is_same_v<Family, NormThenGate> && (kGate == Gate::none || kGate == Gate::relu);

  template <class AnyVolume>
  [[nodiscard]] FOLDNORM_INLINE Sheet<AnyVolume> sheet(const AnyVolume& volume) const {
    return {volume, sample_, is_planar_};
  }

  // More positions in one float32 sum would cost accuracy.
  [[nodiscard]] FOLDNORM_INLINE std::int64_t stretch() const {
    return is_planar_ ? 64 * kPatchFloats : 2048;
  }

  static Moments moments_of(const Sheet<ConstVolume>& input, Run run) {
    Moments moments;
    with_dtype(input.dtype, [&](auto tag) FOLDNORM_LAMBDA {
      const Row<SameDType<decltype(tag)::value>, const void> row = {input.data, input.dtype};
      moments = moments_of_columns(row, {run.first, run.first + run.count});
    });
    return moments;
  }

  template <class Body>
  FOLDNORM_INLINE void for_each_channel(Range channels, Body body) const {
    const int width = problem_.channels / problem_.groups;
    int c = static_cast<int>(channels.begin);
    for (int group = c / width; c < channels.end; ++group) {
      const std::int64_t end = run_of(group, width, channels.end).end;
      for (; c < end; ++c) body(c, group);
    }
  }

  template <class TermsOf, class Body>
  FOLDNORM_INLINE void for_each_strip(TermsOf terms_of, Body body) const {
    for_each_part(channels_, kCpuLayer, [&](Range strip) {
      StripTerms terms;
      for_each_channel(strip, [&](int c, int group) FOLDNORM_LAMBDA {
        terms.set(c - strip.begin, terms_of(c, group));
      });
      for (std::int64_t i = strip.size(); i < kLanes && !is_planar_; ++i) terms.set(i, {});
      body(strip, terms);
    });
  }

  template <class Body>
  FOLDNORM_INLINE void for_each_patch_of(Range strip, Range positions, Body body) const {
    for_each_patch(is_planar_ ? Patch{strip, positions} : Patch{positions, strip}, body);
  }

  // Calls body(terms, row, column) for the vectors of a patch.
  template <class Body>
  FOLDNORM_INLINE void for_each_vector_of(const Patch patch, Range strip,
                                          const StripTerms& strip_terms, Body body) const {
    const bool is_planar = is_planar_;
    for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
      if (is_planar) {
        const auto terms = strip_terms.of_one<Floats>(patch.rows.begin - strip.begin + row);
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto /*fresh*/)
                                                  FOLDNORM_LAMBDA { body(terms, row, i); });
      } else {
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto /*fresh*/) FOLDNORM_LAMBDA {
          body(strip_terms.of_lanes(i), row, i);
        });
      }
    }
  }

  // The gradient that reaches own_gate(). After a residual it is that one's, before any rounding.
  ConstPatchRows incoming(const ImageNormBackward& args, const Patch& patch, ConstPatchRows xs,
                          Range strip, const StripTerms& strip_terms, PatchBuffer& buffer) const {
    if (!kTakesResidual || args.grad_residual.data == nullptr)
      return buffer.read(sheet(args.grad_output), patch, Padding::zeros);
    PatchBuffer for_grad;
    PatchBuffer for_kept;
    const auto grads = for_grad.read(sheet(args.grad_output), patch, Padding::zeros);
    const auto kept = for_kept.read(sheet(args.output_or_residual), patch, Padding::repeat);
    const auto results = buffer.own_room(patch);
    const bool is_output = output_tells_gate(problem_.gate, problem_.negative_slope);
    with_gate(typename Family::Gates{}, problem_.gate, [&](auto gate) {
      for_each_vector_of(
          patch, strip, strip_terms,
          [&](const ChannelTerms<Floats>& terms, std::int64_t row, std::int64_t i) FOLDNORM_LAMBDA {
            results.set(row, i,
                        WithResidual::gradient<Cpu, decltype(gate)::value>(
                            terms, xs.get(row, i), grads.get(row, i), kept.get(row, i), is_output));
          });
    });
    return {results.data, results.dtype, results.pitch};
  }

  template <Gate kGate>
  void add_gradient(const ImageNormBackward& args, Range strip, Range positions,
                    const StripTerms& strip_terms, StripSums& totals) const {
    PatchBuffer for_x;
    PatchBuffer for_grad;
    for_each_patch_of(strip, positions, [&](const Patch patch) FOLDNORM_LAMBDA {
      const auto xs = for_x.read(sheet(problem_.input), patch, Padding::repeat);
      const auto grads = incoming(args, patch, xs, strip, strip_terms, for_grad);
      if (args.grad_residual.data != nullptr) for_grad.write_own(sheet(args.grad_residual), patch);
      const auto add_patch = [&]<class DTypes>(DTypes) FOLDNORM_LAMBDA {
        for (std::int64_t row = 0; is_planar_ && row < patch.rows.size(); ++row) {
          const std::int64_t channel = patch.rows.begin - strip.begin + row;
          const auto terms = strip_terms.of_one<Floats>(channel);
          Sums<4, Floats> sums = {};
          for_each_vector(patch.padded_width(), [&](std::int64_t i, auto fresh) FOLDNORM_LAMBDA {
            Family::template add_gradient<Cpu, kGate>(sums, terms, xs.template get<DTypes>(row, i),
                                                      fresh(grads.template get<DTypes>(row, i)));
          });
          for (int n = 0; n < Family::kSums; ++n) totals[n][channel] += stdx::reduce(sums.value[n]);
        }
        if (is_planar_) return;
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto fresh) FOLDNORM_LAMBDA {
          const auto terms = strip_terms.of_lanes(i);
          Sums<4, Floats> sums = {};
          for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
            Family::template add_gradient<Cpu, kGate>(sums, terms, xs.template get<DTypes>(row, i),
                                                      grads.template get<DTypes>(row, i));
          }
          for (int n = 0; n < Family::kSums; ++n)
            put_vector(totals[n] + i, vector_at(totals[n] + i) + fresh(sums.value[n]));
        });
      };
      with_patch_dtypes<kIsLight<kGate>>(add_patch, xs, grads);
    });
  }

  // Writes formula(terms, x, second) for the patches that second_of(patch, xs, buffer) gives.
  template <bool kIsWorthDTypes, class SecondOf, class Formula>
  FOLDNORM_INLINE void map_patches(const Volume& result, Range strip, const StripTerms& strip_terms,
                                   SecondOf second_of, Formula formula) const {
    PatchBuffer for_x;
    PatchBuffer for_second;
    PatchBuffer for_result;
    for_each_patch_of(strip, positions_, [&](const Patch patch) FOLDNORM_LAMBDA {
      const auto xs = for_x.read(sheet(problem_.input), patch, Padding::repeat);
      const ConstPatchRows seconds = second_of(patch, xs, for_second);
      const auto results = for_result.room_for(sheet(result), patch);
      const auto map_patch = [=, this, &strip_terms]<class DTypes>(DTypes) FOLDNORM_LAMBDA {
        for_each_vector_of(patch, strip, strip_terms,
                           [&](const ChannelTerms<Floats>& terms, std::int64_t row, std::int64_t i)
                               FOLDNORM_LAMBDA {
                                 results.template set<DTypes>(
                                     row, i,
                                     formula(terms, xs.template get<DTypes>(row, i),
                                             seconds.template get<DTypes>(row, i)));
                               });
      };
      with_patch_dtypes<kIsWorthDTypes>(map_patch, xs, seconds, results);
      for_result.write(sheet(result), patch);
    });
  }

  template <Gate kGate>
  void map_strip(const ImageNormForward& args, Range strip, const StripTerms& strip_terms) const {
    using Terms = ChannelTerms<Floats>;
    if constexpr (kTakesResidual) {
      if (args.residual.data != nullptr) {
        return map_patches<false>(
            args.output, strip, strip_terms,
            [&](const Patch& patch, ConstPatchRows /*xs*/, PatchBuffer& buffer) FOLDNORM_LAMBDA {
              return buffer.read(sheet(args.residual), patch, Padding::zeros);
            },
            [](const Terms& terms, const Floats& x, const Floats& residual)
                FOLDNORM_LAMBDA { return WithResidual::output<Cpu, kGate>(terms, x, residual); });
      }
    }
    map_patches<kIsLight<kGate>>(
        args.output, strip, strip_terms,
        [](const Patch& /*patch*/, ConstPatchRows xs, PatchBuffer& /*buffer*/)
            FOLDNORM_LAMBDA { return xs; },
        [](const Terms& terms, const Floats& x, const Floats& /*x*/)
            FOLDNORM_LAMBDA { return Family::template output<Cpu, kGate>(terms, x); });
  }

  template <Gate kGate>
  void map_strip(const ImageNormBackward& args, Range strip, const StripTerms& strip_terms) const {
    map_patches<kIsLight<kGate>>(
        args.grad_input, strip, strip_terms,
        [&](const Patch& patch, ConstPatchRows xs, PatchBuffer& buffer)
            FOLDNORM_LAMBDA { return incoming(args, patch, xs, strip, strip_terms, buffer); },
        [](const ChannelTerms<Floats>& terms, const Floats& x, const Floats& grad) FOLDNORM_LAMBDA {
          return input_gradient(terms, x, through_gate<Family, Cpu, kGate>(terms, x, grad));
        });
  }

  const ImageNorm& problem_;
  std::int64_t sample_;
  Range channels_;
  Range positions_;
  bool is_planar_;
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
