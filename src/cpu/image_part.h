// Folds and maps some channels and positions of one sample. A vector has neighbouring positions of
// one channel if the positions are adjacent, and neighbouring channels otherwise.
#pragma once

#include "cpu/arithmetic.h"
#include "cpu/patches.h"
#include "ops/image_norm.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// A struct of floats for each channel of a strip, stored field by field.
template <class Scalars, class Vectors>
class ChannelFields {
 public:
  FOLDNORM_INLINE void set(std::int64_t channel, const Scalars& values) {
    const auto parts = std::bit_cast<std::array<float, kFields>>(values);
    for (int field = 0; field < kFields; ++field) fields_[field][channel] = parts[field];
  }

  // Of one channel in every lane, or of as many channels as there are lanes.
  [[nodiscard]] FOLDNORM_INLINE Vectors vectors(std::int64_t channel, bool is_one) const {
    return [&]<int... kField>(std::integer_sequence<int, kField...>) FOLDNORM_LAMBDA {
      return Vectors{
          (is_one ? Floats(fields_[kField][channel]) : vector_at(fields_[kField] + channel))...};
    }(std::make_integer_sequence<int, kFields>());
  }

 private:
  static constexpr int kFields = sizeof(Scalars) / sizeof(float);
  float fields_[kFields][kCpuLayer];
};

template <class Family>
class ImagePart {
 public:
  using Terms = ChannelTerms<float>;

  FOLDNORM_INLINE ImagePart(const ImageNorm& problem, std::int64_t sample, Range channels,
                            Range positions)
      : problem_(problem),
        sample_(sample),
        channels_(channels),
        positions_(positions),
        is_planar_(is_planar(problem)) {}

  // Calls take(channel, moments), perhaps several times for each.
  template <class Take>
  void fold_moments(Take take) const {
    const Sheet input = sheet(problem_.input);
    if (is_planar_) {
      for (std::int64_t c = channels_.begin; c < channels_.end; ++c) {
        for_each_part(positions_, plan::kCpuTile,
                      [&](Range some) { take(c, moments_of(input, input.run(c, some))); });
      }
      return;
    }
    for_each_part(channels_, kCpuLayer, [&](Range strip) {
      for_each_part(positions_, stretch(), [&](Range some) {
        const ColumnMoments moments(input, {some, strip});
        for (std::int64_t c = strip.begin; c < strip.end; ++c) take(c, moments[c - strip.begin]);
      });
    });
  }

  // Calls take(channel, completed sums), perhaps several times for each.
  template <class TermsOf, class Take>
  void fold_gradient(const ConstVolume& incoming, TermsOf terms_of, Take take) const {
    for_each_strip(terms_of, [&](Range strip, const StripTerms& terms) {
      for_each_part(positions_, stretch(), [&](Range some) {
        StripSums sums;
        for (auto& each : sums) std::memset(each, 0, padded(strip) * sizeof(float));
        with_gate<Family::kHasGate>(problem_.gate, [&](auto gate) {
          add_gradient<decltype(gate)::value>(incoming, strip, some, terms, sums);
        });
        for (std::int64_t i = 0; i < strip.size(); ++i) {
          take(strip.begin + i,
               Family::completed({{sums[0][i], sums[1][i], sums[2][i], sums[3][i]}},
                                 terms_of(strip.begin + i), problem_.formula));
        }
      });
    });
  }

  // Writes the output, or with kBackward the input's gradient.
  template <bool kBackward, class TermsOf>
  void map(const ConstVolume& incoming, const Volume& result, TermsOf terms_of) const {
    for_each_strip(terms_of, [&](Range strip, const StripTerms& terms) {
      with_gate<Family::kHasGate>(problem_.gate, [&](auto gate) {
        map_strip<kBackward, decltype(gate)::value>(incoming, result, strip, terms);
      });
    });
  }

 private:
  using StripTerms = ChannelFields<Terms, ChannelTerms<Floats>>;
  using StripSums = float[4][kCpuLayer];

  // The vectors of a patch that have the same terms.
  struct Line {
    std::int64_t channel;  // the first, within the strip
    std::int64_t row;
    std::int64_t column;
    std::int64_t vectors;
  };

  template <class Float>
  struct Cursor {
    Float* at;
    std::int64_t step;

    FOLDNORM_INLINE Float* next() { return std::exchange(at, at + step); }
  };

  template <class Float>
  [[nodiscard]] FOLDNORM_INLINE Cursor<Float> along(const Line& line, FloatRows<Float> rows) const {
    return {rows.at(line.row, line.column), is_planar_ ? kLanes : rows.pitch};
  }

  template <class AnyVolume>
  [[nodiscard]] FOLDNORM_INLINE Sheet<AnyVolume> sheet(const AnyVolume& volume) const {
    return {volume, sample_, is_planar_};
  }

  static FOLDNORM_INLINE std::int64_t padded(Range strip) { return round_up(strip.size(), kLanes); }

  // More positions in one float32 sum would cost accuracy.
  [[nodiscard]] FOLDNORM_INLINE std::int64_t stretch() const {
    return is_planar_ ? 64 * kPatchFloats : 1024;
  }

  static Moments moments_of(const Sheet<ConstVolume>& input, Run run) {
    float floats[plan::kCpuTile];
    const float* x = floats;
    if (input.dtype == DType::float32) {
      x = static_cast<const float*>(input.data) + run.first;
    } else {
      read_run(input.data, input.dtype, run, floats);
    }
    return moments_of_columns(Row<SameDType<DType::float32>, const float>{x, DType::float32},
                              {0, run.count});
  }

  template <class TermsOf, class Body>
  FOLDNORM_INLINE void for_each_strip(TermsOf terms_of, Body body) const {
    for_each_part(channels_, kCpuLayer, [&](Range strip) {
      StripTerms terms;
      for (std::int64_t i = 0; i < strip.size(); ++i) terms.set(i, terms_of(strip.begin + i));
      if (!is_planar_) {
        for (std::int64_t i = strip.size(); i < padded(strip); ++i) terms.set(i, {});
      }
      body(strip, terms);
    });
  }

  // Calls body(patch), where a patch's lines are then for_each_line()'s.
  template <class Body>
  FOLDNORM_INLINE void for_each_patch_of(Range strip, Range positions, Body body) const {
    for_each_patch(is_planar_ ? Patch{strip, positions} : Patch{positions, strip}, body);
  }

  template <class Body>
  FOLDNORM_INLINE void for_each_line(Range strip, const Patch& patch, Body body) const {
    const std::int64_t vectors = patch.padded_width() / kLanes;
    for (std::int64_t i = 0; i < (is_planar_ ? patch.rows.size() : vectors); ++i) {
      body(is_planar_ ? Line{patch.rows.begin - strip.begin + i, i, 0, vectors}
                      : Line{i * kLanes, 0, i * kLanes, patch.rows.size()});
    }
  }

  template <Gate kGate>
  void add_gradient(const ConstVolume& incoming, Range strip, Range positions,
                    const StripTerms& strip_terms, StripSums& totals) const {
    PatchBuffer for_x;
    PatchBuffer for_grad;
    for_each_patch_of(strip, positions, [&](const Patch& patch) FOLDNORM_LAMBDA {
      const auto xs = for_x.read(sheet(problem_.input), patch, Padding::repeat);
      const auto grads = for_grad.read(sheet(incoming), patch, Padding::zeros);
      for_each_line(strip, patch, [&](const Line& line) FOLDNORM_LAMBDA {
        const auto terms = strip_terms.vectors(line.channel, is_planar_);
        auto x = along(line, xs);
        auto grad = along(line, grads);
        Sums<4, Floats> sums = {};
        for (std::int64_t i = 0; i < line.vectors; ++i) {
          Family::template add_gradient<Cpu, kGate>(sums, terms, vector_at(x.next()),
                                                    vector_at(grad.next()));
        }
        for (int n = 0; n < 4; ++n) {
          float* total = totals[n] + line.channel;
          if (is_planar_) {
            *total += stdx::reduce(sums.value[n]);
          } else {
            put_vector(total, vector_at(total) + sums.value[n]);
          }
        }
      });
    });
  }

  template <bool kBackward, Gate kGate>
  void map_strip(const ConstVolume& incoming, const Volume& result, Range strip,
                 const StripTerms& strip_terms) const {
    PatchBuffer for_x;
    PatchBuffer for_grad;
    for_each_patch_of(strip, positions_, [&](const Patch& patch) FOLDNORM_LAMBDA {
      const auto xs = for_x.read(sheet(problem_.input), patch, Padding::repeat);
      const auto grads = kBackward ? for_grad.read(sheet(incoming), patch, Padding::zeros) : xs;
      const auto results = for_x.room_for(sheet(result), patch);
      for_each_line(strip, patch, [&](const Line& line) FOLDNORM_LAMBDA {
        const auto terms = strip_terms.vectors(line.channel, is_planar_);
        auto x = along(line, xs);
        auto grad = along(line, grads);
        auto to = along(line, results);
        for (std::int64_t i = 0; i < line.vectors; ++i) {
          const Floats value = vector_at(x.next());
          if constexpr (kBackward) {
            put_vector(to.next(), input_gradient(terms, value,
                                                 through_gate<Family, Cpu, kGate>(
                                                     terms, value, vector_at(grad.next()))));
          } else {
            put_vector(to.next(), Family::template output<Cpu, kGate>(terms, value));
          }
        }
      });
      for_x.write(sheet(result), patch);
    });
  }

  const ImageNorm& problem_;
  std::int64_t sample_;
  Range channels_;
  Range positions_;
  bool is_planar_;
};

}  // namespace foldnorm::cpu::FOLDNORM_ISA
