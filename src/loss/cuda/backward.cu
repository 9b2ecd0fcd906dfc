#include "loss/cuda/planes.h"
#include "loss/cuda/tiles.cuh"

namespace foldnorm::cuda {
namespace {

using Slopes = OverlapMath::Slopes;

// The block works out each class's slopes once. Empty slots get zeros, and one more slot has the
// gradient of the cross entropy.
template <class Slots>
__device__ __forceinline__ void share_slopes(const OverlapLossBackward& args, unsigned sample,
                                             const Slots& slots, float4* shared,
                                             Slopes (&slopes)[Slots::K]) {
  for (int c = threadIdx.x; c < Slots::K * slots.lanes; c += blockDim.x)
    shared[c] = to_slot(c < args.problem.classes ? OverlapMath::slopes(args, sample, c) : Slopes{});
  if (threadIdx.x == 0) shared[Slots::K * slots.lanes].x = OverlapMath::entropy_gradient(args);
  __syncthreads();
  unrolled<Slots::K>(
      [&](int k) { slopes[k] = from_slot<Slopes>(shared[slots.lane + k * slots.lanes]); });
}

// Replaces the predictions with the gradient. What does not count gets 0, even if it is NaN.
// The cross entropy's slopes stay in `shared`, since the registers are full.
template <LossKernel kKernel, class Slots>
__device__ __forceinline__ void differentiate(const OverlapLossBackward& args, const Slots& slots,
                                              const Targets<Slots, kKernel>& targets,
                                              const Slopes (&slopes)[Slots::K],
                                              const float4* shared, typename Slots::Values& p) {
  constexpr int K = Slots::K;
  constexpr int V = Slots::V;
  constexpr bool kLabels = kKernel != LossKernel::dense;
  const Activation activation = activation_of<kKernel>(args.problem);
  const bool adds_entropy = has_entropy<kKernel>(args.problem);
  const auto entropy_slope = [&](int c) { return from_slot<Slopes>(shared[c]).entropy; };
  // The hidden lane keeps the compiler from holding each slot's address from round to round.
  const auto of_slot = [&, lane = computed_once(slots.lane)](int k) {
    return entropy_slope(lane + k * slots.lanes);
  };
  const auto pull = [&](int v, int k) {
    return targets.counts(v, k) ? of_slot(k) * targets.t(v, k) : 0;
  };
  const auto replace = [&](auto gradient) {
    unrolled<V * K>([&](int i) {
      const int v = i / K;
      const int k = i % K;
      p[v][k] = targets.counts(v, k) ? gradient(k, p[v][k], targets.t(v, k)) : 0;
    });
  };
  if (!kLabels && args.by_target) {
    replace([&](int k, float own, float t) { return slopes[k].by(t, own); });
  } else if (activation == Activation::softmax) {
    typename Slots::Values by_p;
    float mean[V] = {};
    // The cross entropy adds p times the sum of the pulls, less each class's own.
    if (!kLabels && adds_entropy)
      unrolled<V * K>([&](int i) { mean[i / K] -= pull(i / K, i % K); });
    unrolled<V>([&](int v) {
      float chains[2] = {mean[v]};
      unrolled<K>([&](int k) {
        by_p[v][k] = targets.counts(v, k) ? slopes[k].by(p[v][k], targets.t(v, k)) : 0;
        if (targets.counts(v, k) && slots.has(k))
          chains[k % 2] = multiply_add(p[v][k], by_p[v][k], chains[k % 2]);
      });
      mean[v] = chains[0] + chains[1];
    });
    slots.fold(mean, [](float a, float b) { return a + b; });
    float of_label[V] = {};
    if constexpr (kLabels) {
      if (adds_entropy) {
        unrolled<V>([&](int v) {
          of_label[v] = entropy_slope(targets.class_at(v, args.problem.classes));
          mean[v] -= of_label[v];
        });
      }
    }
    unrolled<V * K>([&](int i) {
      const int v = i / K;
      const int k = i % K;
      // An element that is left out still moves the others at its position.
      p[v][k] = targets.counts(v, k) || mean[v] != 0 ? p[v][k] * (by_p[v][k] - mean[v]) : 0;
    });
    if (adds_entropy) {
      unrolled<V * K>([&](int i) {
        const int v = i / K;
        const int k = i % K;
        p[v][k] -= kLabels ? of_label[v] * targets.t(v, k) : pull(v, k);
      });
    }
  } else if (activation == Activation::sigmoid) {
    const auto of_overlap = [&](int k, float own, float t) {
      return slopes[k].by(own, t) * multiply_add(-own, own, own);
    };
    if (adds_entropy) {
      const float entropy_gradient = shared[K * slots.lanes].x;
      replace([&](int k, float own, float t) {
        return of_overlap(k, own, t) +
               EntropyMath::sigmoid_gradient(own, t, entropy_gradient, of_slot(k));
      });
    } else {
      replace(of_overlap);
    }
  } else {
    replace([&](int k, float own, float t) { return slopes[k].by(own, t); });
  }
  unrolled<V>([&](int v) {
    if (!targets.counts(v)) unrolled<K>([&](int k) { p[v][k] = 0; });
  });
}

template <DType D, class Slots>
__device__ __forceinline__ void put(const Slots& slots, const Tile& tile, int position,
                                    const typename Slots::Values& values) {
  // Rounding two at once takes one instruction.
  constexpr int kCount = Slots::V * Slots::K;
  float flat[kCount];
  unrolled<kCount>([&](int i) { flat[i] = values[i / Slots::K][i % Slots::K]; });
  const auto rounded = Pack<D, kCount>::round(flat);
  slots.for_each(tile, position, [&](int v, int k, char* at) {
    const int i = v * Slots::K + k;
    if (slots.has(k)) rounded.store_element(at - i * kSizeOf<D>, i);
  });
}

template <int kVariant, LossKernel kKernel>
__global__ void __maxnreg__(plan::kLossRegisters)
    loss_backward(const __grid_constant__ OverlapLossBackward args,
                  const __grid_constant__ LossTiling tiling, const LabelCodes codes) {
  using Slots = LossSlots<kVariant>;
  const OverlapLoss& problem = args.problem;
  await_previous_kernel();
  const LossStream stream(problem, tiling);
  const Slots slots(problem.classes, tiling.lanes);
  const int room = tiling.stages * tiling.stage_bytes();
  Slopes slopes[Slots::K];
  auto* shared = reinterpret_cast<float4*>(shared_memory() + room + tiling.gradient.shared_bytes);
  share_slopes(args, stream.sample, slots, shared, slopes);

  stream.for_each_tile([&](const Tile& input, const Tile& target, unsigned tile, int positions) {
    const Tile gradient = stream.tile_of(tiling.gradient, tile, room);
#pragma unroll 1
    for (int round = 0; round < positions; round += Slots::V * slots.position_step) {
      const int position = round + slots.first_position;
      const Targets<Slots, kKernel> targets(problem, codes, slots, target, position, positions);
      typename Slots::Values values;
      load_predictions<kKernel>(problem, slots, input, position, values);
      differentiate<kKernel>(args, slots, targets, slopes, shared, values);
      with_dtype(args.gradient.dtype,
                 [&](auto tag) { put<decltype(tag)::value>(slots, gradient, position, values); });
    }
    __syncthreads();
    gradient.store(positions);
  });
}

}  // namespace

template <>
void run(const OverlapLossBackward& args, const plan::LossPlan& plan, const Context& context,
         std::byte* /*workspace*/) {
  if (plan.planes) return map_planes(args, plan, context);
  with_loss_kernel(args.problem, plan, [&](auto index, auto kernel) {
    launch<loss_backward<decltype(index)::value, decltype(kernel)::value>>(
        loss_launch(args.problem, plan), context, args, plan.tiling, LabelCodes(args.problem));
  });
}

}  // namespace foldnorm::cuda
