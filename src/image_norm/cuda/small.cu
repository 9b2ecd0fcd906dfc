// Small image norms in one launch, where the other kernels need two or three. Launches are most of
// their cost, so elements are read one by one, and read again from L1.
#include "image_norm/cuda/launch.cuh"

namespace foldnorm::cuda {
namespace {

using plan::SmallImage;

// One channel of one sample, in this block's group.
struct Instance {
  __device__ Instance(const SmallImage& plan, unsigned index, int groups)
      : sample(index / plan.by_channel.count),
        in_group(index - sample * plan.by_channel.count),
        channel(blockIdx.x * plan.by_channel.count + in_group),
        group(std::int64_t{sample} * groups + blockIdx.x) {}

  template <class AnyVolume>
  [[nodiscard]] __device__ std::int64_t offset(const AnyVolume& volume, int position) const {
    return sample * volume.strides[0] + channel * volume.strides[1] + position * volume.strides[2];
  }

  [[nodiscard]] __device__ float read(const ConstVolume& volume, int position) const {
    const char* at =
        static_cast<const char*>(volume.data) + offset(volume, position) * size_of(volume.dtype);
    return Gpu::read({at, volume.dtype}, 0, 0);
  }

  __device__ void write(const Volume& volume, int position, float value) const {
    char* at = static_cast<char*>(volume.data) + offset(volume, position) * size_of(volume.dtype);
    Gpu::write({at, volume.dtype}, 0, value);
  }

  template <class Math>
  [[nodiscard]] __device__ ChannelTerms<float> terms(const Math& math) const {
    return math.in_group(math.parameters(channel), math.saved(group));
  }

  int sample;
  int in_group;
  int channel;
  std::int64_t group;
};

// Puts finish(instance, total of its get(instance, position)) into the table.
template <class Entry, class Get, class Finish>
__device__ __forceinline__ void fold_instances(const SmallImage& plan, int groups, Get get,
                                               Finish finish) {
  fold_entries<Entry>(
      plan.by_instance,
      [&](int index, unsigned i) {
        return get(Instance(plan, index, groups), i - index * plan.by_instance.length);
      },
      [&](int index, int lane, const Entry& total) {
        if (lane == 0) slots_at(0)[index] = to_slot(finish(Instance(plan, index, groups), total));
      });
  __syncthreads();
}

// Calls take(channel in the group, its total over the samples) in one thread for each.
template <class Entry, class Take>
__device__ __forceinline__ void fold_channels(const SmallImage& plan, Take take) {
  const Segments& channels = plan.by_channel;
  fold_entries<Entry>(
      channels,
      [&](int channel, unsigned i) {
        return from_slot<Entry>(
            slots_at(0)[(i - channel * channels.length) * channels.count + channel]);
      },
      [&](int channel, int lane, const Entry& total) {
        if (lane == 0) take(channel, total);
      });
}

template <class Body>
__device__ __forceinline__ void for_each_element(const SmallImage& plan, int groups, Body body) {
  const unsigned positions = plan.by_instance.length;
  for (unsigned i = threadIdx.x; i < plan.by_instance.count * positions; i += blockDim.x)
    body(Instance(plan, i / positions, groups), i % positions);
}

// Only the B formulas need a second launch forward.
__global__ void __launch_bounds__(plan::kMaxImageThreads)
    small_forward(const __grid_constant__ ImageMath<Maximum, Gpu, ImageNormForward> math,
                  const __grid_constant__ SmallImage plan) {
  const ImageNorm& problem = math.args.problem;
  await_previous_kernel();
  fold_instances<Moments>(
      plan, problem.groups,
      [&](const Instance& at, int position) {
        return Moments{1, at.read(problem.input, position), 0};
      },
      [&](const Instance& at, const Moments& total) {
        math.save(at.group, math.scale_of(total));
        return total;
      });
  fold_channels<Moments>(plan,
                         [&](int, const Moments& total) { math.save_batch(blockIdx.x, total); });
  __syncthreads();
  for_each_element(plan, problem.groups, [&](const Instance& at, int position) {
    at.write(math.args.output, position,
             Maximum::output<Gpu, Gate::none>(at.terms(math), at.read(problem.input, position)));
  });
}

template <class Family>
__global__ void __launch_bounds__(plan::kMaxImageThreads)
    small_backward(const __grid_constant__ ImageMath<Family, Gpu, ImageNormBackward> math,
                   const __grid_constant__ SmallImage plan) {
  using Total = Sums<4>;
  const ImageNormBackward& args = math.args;
  const ImageNorm& problem = args.problem;
  const auto add = [&](Total& sums, const ChannelTerms<float>& terms, float x, float grad) {
    float gated = 0;
    with_gate(typename Family::Gates{}, problem.gate, [&](auto gate) {
      gated = Family::template add_gradient<Gpu, decltype(gate)::value>(sums, terms, x, grad);
    });
    return gated;
  };
  await_previous_kernel();
  fold_instances<Total>(
      plan, problem.groups,
      [&](const Instance& at, int position) {
        Total sums = {};
        add(sums, at.terms(math), at.read(problem.input, position),
            at.read(args.grad_output, position));
        return sums;
      },
      [&](const Instance& at, const Total& total) {
        return Family::completed(total, at.terms(math), problem.formula);
      });

  float4* of_samples = slots_at(0) + plan.by_instance.count;
  float4* of_channels = of_samples + plan.by_sample.count;
  fold_entries<Total>(
      plan.by_sample, [](int /*sample*/, unsigned i) { return from_slot<Total>(slots_at(0)[i]); },
      [&](int sample, int lane, const Total& total) {
        if (lane == 0) of_samples[sample] = to_slot(total);
      });
  fold_channels<Total>(plan, [&](int channel, const Total& total) {
    of_channels[channel] = to_slot(total);
    math.write_parameter_gradients(blockIdx.x * plan.by_channel.count + channel, total);
  });
  if (args.grad_input.data == nullptr) return;
  __syncthreads();
  for_each_element(plan, problem.groups, [&](const Instance& at, int position) {
    const ChannelTerms<float> terms =
        math.pulled(at.terms(math), at.channel, from_slot<Total>(of_samples[at.sample]),
                    from_slot<Total>(of_channels[at.in_group]));
    const float x = at.read(problem.input, position);
    Total unused = {};
    at.write(args.grad_input, position,
             input_gradient(terms, x, add(unused, terms, x, at.read(args.grad_output, position))));
  });
}

Launch small_launch(const SmallImage& plan, int groups, bool overlaps) {
  const int entries = plan.by_instance.count + plan.by_sample.count + plan.by_channel.count;
  return {.grid = dim3(groups),
          .block = dim3(plan.threads),
          .shared_bytes = entries * kPackBytes,
          .overlaps = overlaps};
}

}  // namespace

void run_small(const ImageNormForward& args, const SmallImage& plan, bool overlaps,
               const Context& context) {
  launch<small_forward>(small_launch(plan, args.problem.groups, overlaps), context,
                        ImageMath<Maximum, Gpu, ImageNormForward>(args), plan);
}

void run_small(const ImageNormBackward& args, const SmallImage& plan, bool overlaps,
               const Context& context) {
  with_family(args.problem, [&]<class Family>(Family) {
    if constexpr (!std::is_same_v<Family, Conditioned>) {
      launch<small_backward<Family>>(small_launch(plan, args.problem.groups, overlaps), context,
                                     ImageMath<Family, Gpu, ImageNormBackward>(args), plan);
    }
  });
}

}  // namespace foldnorm::cuda
