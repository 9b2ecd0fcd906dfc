#include "loss/cuda/planes.h"
#include "loss/cuda/tiles.cuh"

namespace foldnorm::cuda {
namespace {

using Slopes = OverlapMath::Slopes;

// The block works out each class's slopes once. Empty slots get zeros.
template <class Slots>
__device__ __forceinline__ void share_slopes(const OverlapLossBackward& args, unsigned sample,
                                             const Slots& slots, float4* shared,
                                             Slopes (&slopes)[Slots::K]) {
  for (int c = threadIdx.x; c < Slots::K * slots.lanes; c += blockDim.x)
    shared[c] = to_slot(c < args.problem.classes ? OverlapMath::slopes(args, sample, c) : Slopes{});
  __syncthreads();
  unrolled<Slots::K>(
      [&](int k) { slopes[k] = from_slot<Slopes>(shared[slots.lane + k * slots.lanes]); });
}

// Replaces the predictions with the gradient. What does not count gets 0, even if it is NaN.
template <class Slots, class Targets>
__device__ __forceinline__ void differentiate(Activation activation, bool by_target,
                                              const Slots& slots, const Targets& targets,
                                              const Slopes (&slopes)[Slots::K],
                                              typename Slots::Values& p) {
  constexpr int K = Slots::K;
  constexpr int V = Slots::V;
  const auto replace = [&](auto gradient) {
    unrolled<V * K>([&](int i) {
      const int v = i / K;
      const int k = i % K;
      p[v][k] = targets.counts(v, k) ? gradient(slopes[k], p[v][k], targets.t(v, k)) : 0;
    });
  };
  if (by_target) {
    replace([](Slopes slope, float own, float t) { return slope.by(t, own); });
  } else if (activation == Activation::softmax) {
    typename Slots::Values by_p;
    float mean[V];
    unrolled<V>([&](int v) {
      float chains[2] = {};
      unrolled<K>([&](int k) {
        by_p[v][k] = targets.counts(v, k) ? slopes[k].by(p[v][k], targets.t(v, k)) : 0;
        if (targets.counts(v, k) && slots.has(k))
          chains[k % 2] = multiply_add(p[v][k], by_p[v][k], chains[k % 2]);
      });
      mean[v] = chains[0] + chains[1];
    });
    slots.fold(mean, [](float a, float b) { return a + b; });
    unrolled<V * K>([&](int i) {
      const int v = i / K;
      const int k = i % K;
      // An element that is left out still moves the others at its position.
      p[v][k] = targets.counts(v, k) || mean[v] != 0 ? p[v][k] * (by_p[v][k] - mean[v]) : 0;
    });
  } else if (activation == Activation::sigmoid) {
    replace([](Slopes slope, float own, float t) {
      return slope.by(own, t) * multiply_add(-own, own, own);
    });
  } else {
    replace([](Slopes slope, float own, float t) { return slope.by(own, t); });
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

template <int kVariant, bool kLabels>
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
  share_slopes(args, stream.sample, slots,
               reinterpret_cast<float4*>(shared_memory() + room + tiling.gradient.shared_bytes),
               slopes);

  stream.for_each_tile([&](const Tile& input, const Tile& target, unsigned tile, int positions) {
    const Tile gradient = stream.tile_of(tiling.gradient, tile, room);
#pragma unroll 1
    for (int round = 0; round < positions; round += Slots::V * slots.position_step) {
      const int position = round + slots.first_position;
      const Targets<Slots, kLabels> targets(problem, codes, slots, target, position, positions);
      typename Slots::Values values;
      load_predictions(problem, slots, input, position, values);
      differentiate(problem.activation, !kLabels && args.by_target, slots, targets, slopes, values);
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
  with_loss_kernel(args.problem, plan, [&](auto index, auto labels) {
    launch<loss_backward<decltype(index)::value, decltype(labels)::value>>(
        loss_launch(args.problem, plan), context, args, plan.tiling, LabelCodes(args.problem));
  });
}

}  // namespace foldnorm::cuda
