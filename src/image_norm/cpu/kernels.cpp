// The image norms. A thread folds and maps whole groups while they are in its cache, or,
// if they are too few or depend on each other, all threads fold, merge and map in turn.
#include "image_norm/cpu/part.h"
#include "image_norm/sides.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// The parts of a problem. Partial statistics are [slab][piece][channel].
class ImageTasks {
 public:
  FOLDNORM_INLINE ImageTasks(const ImageNorm& problem, const plan::CpuPlan& plan,
                             ParallelFor parallel_for)
      : problem_(problem), plan_(plan), parallel_for_(parallel_for) {}

  // Calls body(sample, channels, positions, the index of channel 0 among their partials).
  template <class Body>
  void for_each(const Body& body) const {
    const std::int64_t layers = ceil_div<std::int64_t>(problem_.channels, plan_.layer);
    const std::int64_t length = ceil_div(problem_.positions, plan_.pieces);
    share_out(
        parallel_for_, plan_.slabs * plan_.pieces * layers, plan_.slab_rows * plan_.layer * length,
        [&](Range tasks) {
          for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
            const std::int64_t row = task / layers;
            const Range samples = run_of(row / plan_.pieces, plan_.slab_rows, problem_.samples);
            for (std::int64_t sample = samples.begin; sample < samples.end; ++sample) {
              body(sample, run_of(task % layers, plan_.layer, problem_.channels),
                   run_of(row % plan_.pieces, length, problem_.positions), row * problem_.channels);
            }
          }
        });
  }

  // Calls take(group among all samples', its total). Slabs have one sample.
  template <class Wide, class Take>
  void merge_groups(const Wide* partials, Take take) const {
    const int width = problem_.channels / problem_.groups;
    share_out(parallel_for_, problem_.samples * problem_.groups,
              kCostOfMerge * width * plan_.pieces, [&](Range groups) {
                for (std::int64_t group = groups.begin; group < groups.end; ++group) {
                  const Wide* first = partials +
                                      group / problem_.groups * plan_.pieces * problem_.channels +
                                      group % problem_.groups * width;
                  Wide total = {};
                  for (int c = 0; c < width; ++c)
                    total.add(wide_total(first + c, plan_.pieces, problem_.channels));
                  take(group, total.rounded());
                }
              });
  }

  // Calls take(channel, its total over the batch).
  template <class Wide, class Take>
  void merge_channels(const Wide* partials, Take take) const {
    const std::int64_t count = plan_.slabs * plan_.pieces;
    share_out(parallel_for_, problem_.channels, kCostOfMerge * count, [&](Range channels) {
      for (std::int64_t c = channels.begin; c < channels.end; ++c)
        take(static_cast<int>(c), wide_total(partials + c, count, problem_.channels).rounded());
    });
  }

  // `totals` are those of the groups, and the third of the partial sums is Σ(x − mean).
  void write_side_gradients(const SideGradients<Cpu>& sides, const WideSums<4>* partials,
                            const Sums<4>* totals) const {
    const int channels = problem_.channels;
    share_out(parallel_for_, channels, 4 * kCostOfMerge * problem_.samples, [&](Range some) {
      for (auto c = static_cast<int>(some.begin); c < some.end; ++c) {
        WideSums<4> of_channel = {};
        for (std::int64_t sample = 0; sample < problem_.samples; ++sample) {
          const Sums<4> own =
              wide_total(partials + sample * plan_.pieces * channels + c, plan_.pieces, channels)
                  .rounded();
          const Sums<4>& group = totals[sides.group_of(sample, c)];
          sides.write_instance(sample, c, sides.shares(sample, c, own, group, true, false));
          of_channel.add(sides.shares(sample, c, own, group, true, true));
        }
        sides.write_channel(c, of_channel.rounded());
      }
    });
  }

 private:
  static constexpr std::int64_t kCostOfMerge = 16;  // in elements

  const ImageNorm& problem_;
  const plan::CpuPlan& plan_;
  ParallelFor parallel_for_;
};

// Once the terms have taken the sides in, the elements are a plain norm's.
template <class Family>
using Part =
    ImagePart<std::conditional_t<std::is_same_v<Family, Conditioned>, NormThenGate, Family>>;

FOLDNORM_INLINE int group_of(const ImageNorm& problem, std::int64_t channel) {
  return static_cast<int>(channel) / (problem.channels / problem.groups);
}

// Gives terms_of(channel, group). No store can reach its own copy, whose fields stay in registers.
template <class Math>
FOLDNORM_INLINE auto saved_terms(const Math& math, std::int64_t sample) {
  return [math, sample](int channel, int group) FOLDNORM_LAMBDA {
    return math.in_group(math.parameters(sample, channel),
                         math.saved(sample * math.groups_in_sample() + group));
  };
}

// Folds and saves the groups of those channels.
template <class Family, class Math>
void save_whole_groups(const Math& math, std::int64_t sample, Range channels) {
  const ImageNorm& problem = math.args.problem;
  const Range groups = {group_of(problem, channels.begin), group_of(problem, channels.end)};
  // Planes that follow each other fold quicker as one.
  ImageNorm seen = problem;
  if (!Math::kHasSides && is_planar(problem) && problem.input.strides[1] == problem.positions) {
    seen.input.strides[1] = seen.positions *= problem.channels / problem.groups;
    seen.channels = problem.groups;
    channels = groups;
  }
  WideMoments totals[kCpuLayer];
  std::memset(totals, 0, groups.size() * sizeof(WideMoments));
  Part<Family>(seen, sample, channels, {0, seen.positions})
      .fold_moments([&](int c, int group, const Moments& some) {
        totals[group - groups.begin].add(math.with_input_bias(some, math.parameters(sample, c)));
      });
  for (std::int64_t group = groups.begin; group < groups.end; ++group) {
    math.save(sample * problem.groups + group,
              math.scale_of(totals[group - groups.begin].rounded()));
  }
}

inline void image_norm_forward(const ImageNormForward& args, const plan::CpuPlan& plan,
                               ParallelFor parallel_for, std::byte* workspace) {
  const ImageNorm& problem = args.problem;
  const ImageTasks tasks(problem, plan, parallel_for);
  with_family(problem, [&]<class Family>(Family) {
    const ImageMath<Family, Cpu, ImageNormForward> math(args);
    if (plan.partials_bytes > 0) {
      auto* partials = reinterpret_cast<WideMoments*>(workspace);
      std::memset(workspace, 0, plan.partials_bytes);
      tasks.for_each([&](std::int64_t sample, Range channels, Range positions, std::int64_t row) {
        Part<Family>(problem, sample, channels, positions)
            .fold_moments([&](int c, int /*group*/, const Moments& some) {
              partials[row + c].add(math.with_input_bias(some, math.parameters(sample, c)));
            });
      });
      if (!is_batch_norm(problem)) {
        tasks.merge_groups(partials, [&](std::int64_t group, const Moments& total) {
          math.save(group, math.scale_of(total));
        });
      }
      if (joins_samples(problem))
        tasks.merge_channels(partials, [&](int c, const Moments& all) { math.save_batch(c, all); });
    }
    for (int c = 0; is_frozen(problem) && c < problem.channels; ++c) math.save_running(c);
    tasks.for_each([&](std::int64_t sample, Range channels, Range positions, std::int64_t) {
      if (!plan.is_split && has_statistics(problem) && !is_frozen(problem))
        save_whole_groups<Family>(math, sample, channels);
      Part<Family>(problem, sample, channels, positions).map(args, saved_terms(math, sample));
    });
  });
}

// Replaces the third of a part's partial sums with Σ(x − mean).
template <class AnyPart, class TermsOf>
void keep_deviations(const AnyPart& part, Range channels, TermsOf terms_of, WideSums<4>* partials) {
  for (std::int64_t c = channels.begin; c < channels.end; ++c) partials[c].value[2] = 0;
  part.fold_moments([&](int c, int group, const Moments& some) {
    partials[c].value[2] += some.count * (some.mean - terms_of(c, group).mean);
  });
}

template <class Family>
void differentiate_image(const ImageNormBackward& args, const plan::CpuPlan& plan,
                         const ImageTasks& tasks, std::byte* workspace) {
  using Math = ImageMath<Family, Cpu, ImageNormBackward>;
  const Math math(args);
  const ImageNorm& problem = args.problem;
  const bool for_input = args.grad_input.data != nullptr;
  auto* partials = plan.partials_bytes > 0 ? reinterpret_cast<WideSums<4>*>(workspace) : nullptr;
  if (partials != nullptr) std::memset(workspace, 0, plan.partials_bytes);
  const bool folds =
      !is_frozen(problem) || wants_parameter_gradients(args) || args.grad_residual.data != nullptr;

  tasks.for_each([&](std::int64_t sample, Range channels, Range positions, std::int64_t row) {
    const Part<Family> part(problem, sample, channels, positions);
    const auto terms_of = saved_terms(math, sample);
    const int first_group = group_of(problem, channels.begin);
    WideSums<4> groups[kCpuLayer];
    std::memset(groups, 0,
                (group_of(problem, channels.end - 1) + 1 - first_group) * sizeof(*groups));
    const auto take = [&](int c, int group, const Sums<4>& some) FOLDNORM_LAMBDA {
      groups[group - first_group].add(some);
      if (partials != nullptr) partials[row + c].add(some);
    };
    if (folds) part.fold_gradient(args, terms_of, take);
    if (plan.is_split || !for_input) return;
    part.map(args, [&](int c, int group) FOLDNORM_LAMBDA {
      return math.pulled(terms_of(c, group), c, groups[group - first_group].rounded(), {});
    });
  });
  if (partials == nullptr) return;

  auto* of_channels = reinterpret_cast<Sums<4>*>(workspace + plan.partials_bytes);
  tasks.merge_channels(partials, [&](int c, const Sums<4>& total) {
    of_channels[c] = total;
    if (!Math::kHasSides) math.write_parameter_gradients(c, total);
  });
  if (!plan.is_split || (!for_input && !Math::kHasSides)) return;
  Sums<4>* of_groups = of_channels + (is_batch_norm(problem) ? 0 : problem.channels);
  if (!is_batch_norm(problem)) {
    tasks.merge_groups(partials,
                       [&](std::int64_t group, const Sums<4>& total) { of_groups[group] = total; });
  }
  tasks.for_each([&](std::int64_t sample, Range channels, Range positions, std::int64_t row) {
    const Part<Family> part(problem, sample, channels, positions);
    const auto terms_of = saved_terms(math, sample);
    if (Math::kHasSides && args.grad_input_bias.data != nullptr)
      keep_deviations(part, channels, terms_of, partials + row);
    if (!for_input) return;
    part.map(args, [&](int c, int group) FOLDNORM_LAMBDA {
      return math.pulled(terms_of(c, group), c, of_groups[sample * math.groups_in_sample() + group],
                         of_channels[c]);
    });
  });
  if constexpr (Math::kHasSides) tasks.write_side_gradients({math}, partials, of_groups);
}

inline void image_norm_backward(const ImageNormBackward& args, const plan::CpuPlan& plan,
                                ParallelFor parallel_for, std::byte* workspace) {
  with_family(args.problem, [&]<class Family>(Family) {
    differentiate_image<Family>(args, plan, {args.problem, plan, parallel_for}, workspace);
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA

namespace foldnorm::cpu {

FOLDNORM_DEFINE_CPU_KERNEL(ImageNormForward, image_norm_forward)
FOLDNORM_DEFINE_CPU_KERNEL(ImageNormBackward, image_norm_backward)

}  // namespace foldnorm::cpu
