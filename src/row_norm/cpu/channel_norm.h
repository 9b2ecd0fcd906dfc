// LayerNorm and RMSNorm over the channels of planes. A thread takes strips of positions, with all
// their channels, and a vector has neighbouring positions.
#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/patches.h"
#include "foldnorm/channel_norm.h"
#include "row_norm/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// Calls body(slab, sample, the strip as a patch). RMSNorm takes LayerNorm's steps with a mean of 0.
template <class Body>
void for_each_position_strip(const ChannelNorm& problem, const plan::CpuPlan& plan,
                             ParallelFor parallel_for, const Body& body) {
  share_out(parallel_for, plan.slabs, plan.slab_rows * plan.layer * problem.channels,
            [&](Range slabs) {
              for (std::int64_t slab = slabs.begin; slab < slabs.end; ++slab) {
                const Range strips = run_of(slab, plan.slab_rows, problem.samples * plan.pieces);
                for (std::int64_t i = strips.begin; i < strips.end; ++i) {
                  body(slab, i / plan.pieces,
                       Patch{{0, problem.channels},
                             run_of(i % plan.pieces, plan.layer, problem.positions)});
                }
              }
            });
}

// What fills the last vector is 0.
struct StripScales {
  float mean[kCpuLayer] = {};
  float rstd[kCpuLayer] = {};

  [[nodiscard]] FOLDNORM_INLINE Floats normalize(const Floats& x, std::int64_t i) const {
    return (x - vector_at(mean + i)) * vector_at(rstd + i);
  }
};

inline void channel_norm_forward(const ChannelNormForward& args, const plan::CpuPlan& plan,
                                 ParallelFor parallel_for, std::byte* /*workspace*/) {
  using Math = RowNorm<Norm::layer, Fused<Cpu>>;
  const ChannelNorm& problem = args.problem;
  const auto normalize = [&](std::int64_t /*slab*/, std::int64_t sample, const Patch& strip) {
    const Sheet input(problem.input, sample, true);
    const Sheet output(args.output, sample, true);
    const ColumnMoments moments(input, strip);
    StripScales scales;
    for (std::int64_t i = 0; i < strip.columns.size(); ++i) {
      const RowScale scale = Math::scale(
          problem.norm == Norm::rms ? about_zero(moments[i]) : moments[i],
          inverse_width_for(problem.epilogue, problem.channels), args.eps, problem.epilogue);
      Math::save(args, sample * problem.positions + strip.columns.begin + i, scale);
      scales.mean[i] = scale.mean;
      scales.rstd[i] = scale.rstd;
    }
    PatchBuffer for_x;
    PatchBuffer for_y;
    for_each_patch(strip, [&](const Patch& patch) FOLDNORM_LAMBDA {
      const auto xs = for_x.read(input, patch, Padding::repeat);
      const auto ys = for_y.room_for(output, patch);
      for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
        const int c = static_cast<int>(patch.rows.begin + row);
        const float weight = Cpu::read(problem.weight, c, kNoWeight);
        const float bias = Cpu::read(args.bias, c, kNoBias);
        Math::Epilogue::with_formula(problem.epilogue, [&](auto epilogue) FOLDNORM_LAMBDA {
          for_each_vector(patch.padded_width(),
                          [&](std::int64_t i, auto /*fresh*/) FOLDNORM_LAMBDA {
                            ys.set(row, i,
                                   epilogue.output(scales.normalize(xs.get(row, i), i),
                                                   Floats(weight), Floats(bias)));
                          });
        });
      }
      for_y.write(output, patch);
    });
  };
  for_each_position_strip(problem, plan, parallel_for, normalize);
}

class ChannelGradient {
 public:
  ChannelGradient(const ChannelNormBackward& args, std::int64_t sample, const Patch& strip)
      : args_(args), sample_(sample), strip_(strip) {
    const std::int64_t first = sample * args.problem.positions + strip.columns.begin;
    const std::size_t bytes = strip.columns.size() * sizeof(float);
    if (args.problem.norm == Norm::layer) std::memcpy(scales_.mean, args.mean + first, bytes);
    std::memcpy(scales_.rstd, args.rstd + first, bytes);
  }

  // Sums over each position, and adds to each channel's sums if there are some.
  void fold(WideSums<2>* of_channels) {
    visit([&](const Patch& patch, ConstPatchRows xs, ConstPatchRows grads) {
      float sums[2][kCpuLayer] = {};  // of this patch alone, for accuracy
      for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
        const float weight = weight_of(patch, row);
        Sums<2, Floats> of_channel = {};
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto fresh) FOLDNORM_LAMBDA {
          const Floats grad = grads.get(row, i);
          const Sums<2, Floats> own = {
              {fresh(grad * scales_.normalize(xs.get(row, i), i)), fresh(grad)}};
          of_channel = merge(of_channel, own);
          for (int n = 0; n < 2; ++n)
            put_vector(sums[n] + i,
                       vector_at(sums[n] + i) + Affine::z_gradient<Floats>(own.value[n], weight));
        });
        if (of_channels == nullptr) continue;
        of_channels[patch.rows.begin + row].add(
            Sums<2>{{stdx::reduce(of_channel.value[0]), stdx::reduce(of_channel.value[1])}});
      }
      const float share = inverse_width_for(args_.problem.epilogue, args_.problem.channels);
      for (int n = 0; n < (args_.problem.norm == Norm::layer ? 2 : 1); ++n) {
        for (std::int64_t i = 0; i < patch.columns.size(); i += kLanes)
          put_vector(means_[n] + i, vector_at(means_[n] + i) + vector_at(sums[n] + i) * share);
      }
    });
    for (std::int64_t i = 0; i < strip_.columns.size(); ++i) {
      if (Fused<Cpu>::is_limited(args_.problem.epilogue, scales_.rstd[i])) means_[0][i] = 0;
    }
  }

  void map() {
    const Sheet result(args_.grad_input, sample_, true);
    PatchBuffer buffer;
    visit([&](const Patch& patch, ConstPatchRows xs, ConstPatchRows grads) {
      const auto results = buffer.room_for(result, patch);
      for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
        const float weight = weight_of(patch, row);
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto /*fresh*/) FOLDNORM_LAMBDA {
          const Floats centered =
              Affine::z_gradient<Floats>(grads.get(row, i), weight) - vector_at(means_[1] + i);
          results.set(row, i,
                      (centered - scales_.normalize(xs.get(row, i), i) * vector_at(means_[0] + i)) *
                          vector_at(scales_.rstd + i));
        });
      }
      buffer.write(result, patch);
    });
  }

 private:
  [[nodiscard]] FOLDNORM_INLINE float weight_of(const Patch& patch, std::int64_t row) const {
    return Cpu::read(args_.problem.weight, static_cast<int>(patch.rows.begin + row), kNoWeight);
  }

  // The gradient of the affine step's result.
  ConstPatchRows affine_gradients(const Patch& patch, ConstPatchRows xs) {
    const auto grads = for_grad_.read({args_.grad_output, sample_, true}, patch, Padding::zeros);
    if (args_.problem.epilogue.activation == Gate::none) return grads;
    const auto results = for_affine_.own_room(patch);
    Fused<Cpu>::with_formula(args_.problem.epilogue, [&](auto epilogue) FOLDNORM_LAMBDA {
      for (std::int64_t row = 0; row < patch.rows.size(); ++row) {
        const Floats weight = weight_of(patch, row);
        const Floats bias =
            Cpu::read(args_.bias, static_cast<int>(patch.rows.begin + row), kNoBias);
        for_each_vector(patch.padded_width(), [&](std::int64_t i, auto /*fresh*/) FOLDNORM_LAMBDA {
          results.set(row, i,
                      epilogue.affine_gradient(grads.get(row, i),
                                               scales_.normalize(xs.get(row, i), i), weight, bias));
        });
      }
    });
    return {results.data, results.dtype, results.pitch};
  }

  template <class Body>
  FOLDNORM_INLINE void visit(Body body) {
    for_each_patch(strip_, [&](const Patch& patch) FOLDNORM_LAMBDA {
      const auto xs = for_x_.read({args_.problem.input, sample_, true}, patch, Padding::zeros);
      body(patch, xs, affine_gradients(patch, xs));
    });
  }

  const ChannelNormBackward& args_;
  std::int64_t sample_;
  Patch strip_;
  StripScales scales_;
  float means_[2][kCpuLayer] = {};  // of g · z and of g, where g is the gradient times the weight
  PatchBuffer for_x_;
  PatchBuffer for_grad_;
  PatchBuffer for_affine_;
};

inline void channel_norm_backward(const ChannelNormBackward& args, const plan::CpuPlan& plan,
                                  ParallelFor parallel_for, std::byte* workspace) {
  const int channels = args.problem.channels;
  auto* partials = plan.partials_bytes > 0 ? reinterpret_cast<WideSums<2>*>(workspace) : nullptr;
  if (partials != nullptr) std::memset(workspace, 0, plan.partials_bytes);
  for_each_position_strip(args.problem, plan, parallel_for,
                          [&](std::int64_t slab, std::int64_t sample, const Patch& strip) {
                            ChannelGradient gradient(args, sample, strip);
                            gradient.fold(partials ? partials + slab * channels : nullptr);
                            if (args.grad_input.data != nullptr) gradient.map();
                          });
  for (int c = 0; partials != nullptr && c < channels; ++c) {
    const Sums<2> total = wide_total(partials + c, plan.slabs, channels).rounded();
    Cpu::write(args.grad_weight, c, total.value[0]);
    Cpu::write(args.grad_bias, c, total.value[1]);
  }
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
