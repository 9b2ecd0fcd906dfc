// How the loss kernels go through a sample. Its tiles pass through shared memory, and from there a
// few lanes share each position's classes. A thread always has the same classes, so it keeps their
// sums or slopes in registers. Dtypes, layouts and options are run-time values.
#pragma once

#include "common/cuda/arithmetic.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/team_fold.cuh"
#include "common/cuda/tile.cuh"
#include "common/cuda/unrolled.cuh"
#include "loss/plan/plan.h"

namespace foldnorm::cuda {

using plan::LossTiling;

// Labels take few bytes, so their kernels are short of issue slots and registers. They leave the
// cross entropy to kernels of its own, which is 3 to 6% quicker.
enum class LossKernel : std::uint8_t { dense, labels, labels_with_entropy };

template <LossKernel kKernel>
__device__ __forceinline__ bool has_entropy(const OverlapLoss& problem) {
  if constexpr (kKernel == LossKernel::dense) return problem.cross_entropy.is_added;
  return kKernel == LossKernel::labels_with_entropy;
}

// These two tell the compiler what a cross entropy rules out.
template <LossKernel kKernel>
__device__ __forceinline__ Overlap overlap_of(const OverlapLoss& problem) {
  if constexpr (kKernel != LossKernel::labels_with_entropy) return problem.overlap;
  return problem.overlap == Overlap::dice ? Overlap::dice : Overlap::squared_dice;
}

template <LossKernel kKernel>
__device__ __forceinline__ Activation activation_of(const OverlapLoss& problem) {
  if constexpr (kKernel != LossKernel::labels_with_entropy) return problem.activation;
  return problem.activation == Activation::softmax ? Activation::softmax : Activation::sigmoid;
}

// A thread's elements in one round: V positions by K *slots*. Slot k has class lane + k * lanes.
template <int kVariant, bool kForwardFromLabels = false>
class LossSlots {
 public:
  static constexpr int K = plan::kLossVariants[kVariant].classes;
  static constexpr int V = plan::loss_variant(kVariant, kForwardFromLabels).positions;
  using Values = float[V][K];

  __device__ __forceinline__ LossSlots(int classes, int lanes)
      : lanes(lanes),
        lane(computed_once(threadIdx.x & (lanes - 1))),
        first_position(computed_once(threadIdx.x >> log2_of(lanes))),
        position_step(blockDim.x >> log2_of(lanes)),
        filled_((classes - lane + lanes - 1) >> log2_of(lanes)) {}

  // The plan takes the smallest variant that is enough, so the slots of the one before are filled.
  [[nodiscard]] __device__ __forceinline__ bool has(int k) const {
    constexpr int kAlwaysFilled = kVariant == 0 ? 0 : plan::kLossVariants[kVariant - 1].classes;
    return k < kAlwaysFilled || k < filled_;
  }

  // Calls body(v, k, address) for the slots of the round that starts at `position`. An empty one
  // gets some other element's address, since a load that always happens is cheaper than a branch.
  template <class Body>
  __device__ __forceinline__ void for_each(const Tile& tile, int position, Body body) const {
    const int step = lanes * tile.depth_step();
    unrolled<V>([&](int v) {
      const unsigned first = tile.address(position + v * position_step, 0);
      unsigned address = first + lane * tile.depth_step();
      unrolled<K>([&](int k) {
        body(v, k, from_shared_address(has(k) ? address : first));
        address = computed_once(address + step);
      });
    });
  }

  template <class Read>
  __device__ __forceinline__ void load(const Tile& tile, int position, float empty, Values& values,
                                       Read read) const {
    for_each(tile, position, [&](int v, int k, const char* at) {
      const float value = read(at);
      values[v][k] = has(k) ? value : empty;
    });
  }

  __device__ __forceinline__ void load(const Tile& tile, int position, float empty, Values& values,
                                       DType dtype) const {
    with_dtype(dtype, [&](auto tag) {
      load(tile, position, empty, values,
           [](const char* at) { return load_element<decltype(tag)::value>(at, 0); });
    });
  }

  // Combines one value for each position over the lanes that share it.
  template <class Combine>
  __device__ __forceinline__ void fold(float (&values)[V], Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= lanes) break;
      unrolled<V>([&](int v) {
        values[v] = combine(values[v], __shfl_xor_sync(kAllLanes, values[v], distance));
      });
    }
  }

  int lanes;
  int lane;
  int first_position;
  int position_step;

 private:
  int filled_;
};

// Two chains, since few warps are resident to hide one's latency.
template <int K, class Combine>
__device__ __forceinline__ float fold_slots(const float (&values)[K], Combine combine) {
  if constexpr (K == 1) {
    return values[0];
  } else {
    float chains[2] = {values[0], values[1]};
    unrolled<K - 2>([&](int k) { chains[k % 2] = combine(chains[k % 2], values[k + 2]); });
    return combine(chains[0], chains[1]);
  }
}

// Of a softmax at each position: the largest logit, and the sum of the powers below it.
template <int V>
struct Normalizers {
  float most[V];
  float total[V];
};

// Every thread of a warp calls this together. Empty slots get 0.
template <LossKernel kKernel, bool kChecks = false, class Slots>
__device__ __forceinline__ Normalizers<Slots::V> load_predictions(const OverlapLoss& problem,
                                                                  const Slots& slots,
                                                                  const Tile& tile, int position,
                                                                  typename Slots::Values& p) {
  const Activation activation = activation_of<kKernel>(problem);
  constexpr int K = Slots::K;
  constexpr int V = Slots::V;
  const auto for_all = [](auto body) { unrolled<V * K>([&](int i) { body(i / K, i % K); }); };
  const float empty = activation == Activation::none ? 0 : -INFINITY;
  slots.load(tile, position, empty, p, problem.input.dtype);

  Normalizers<V> found = {};
  if (activation == Activation::softmax) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const auto add = [](float a, float b) { return a + b; };
    float most[V];
    float total[V];
    unrolled<V>([&](int v) { most[v] = fold_slots(p[v], larger); });
    slots.fold(most, larger);
    for_all([&](int v, int k) { p[v][k] = Gpu::exp_of_negative(p[v][k] - most[v]); });
    unrolled<V>([&](int v) { total[v] = fold_slots(p[v], add); });
    slots.fold(total, add);
    unrolled<V>([&](int v) {
      found.most[v] = most[v];
      found.total[v] = total[v];
      total[v] = Gpu::inverse(total[v]);
    });
    for_all([&](int v, int k) { p[v][k] *= total[v]; });
  } else if (activation == Activation::sigmoid) {
    for_all([&](int v, int k) { p[v][k] = Gpu::sigmoid(p[v][k]); });
  } else if constexpr (kChecks) {
    for_all([&](int v, int k) { p[v][k] = OverlapMath::as_probability<Gpu>(p[v][k]); });
  }
  return found;
}

// One round's targets. Both kinds say whether a position and an element count, and give t.
template <class Slots>
class Labels {
 public:
  __device__ __forceinline__ Labels(const OverlapLoss& /*problem*/, const LabelCodes& codes,
                                    const Slots& slots, const Tile& tile, int position,
                                    int positions) {
    std::uint64_t bits[Slots::V];
    const auto load = [&](auto type) {
      unrolled<Slots::V>([&](int v) {
        bits[v] = *reinterpret_cast<const decltype(type)*>(
            tile.at(position + v * slots.position_step, 0));
      });
    };
    if (codes.size == 8) {
      load(std::uint64_t{});
    } else if (codes.size == 1) {
      load(std::uint8_t{});
    } else if (codes.size == 4) {
      load(std::uint32_t{});
      if (codes.are_floats)
        unrolled<Slots::V>([&](int v) { bits[v] = LabelCodes::of_float(bits[v]); });
    } else {
      load(std::uint16_t{});
    }
    unrolled<Slots::V>([&](int v) {
      counts_[v] = position + v * slots.position_step < positions && !codes.is_ignored(bits[v]);
      has_stray |= counts_[v] && !codes.is_class(bits[v]);
      label_[v] = static_cast<unsigned>(bits[v]);
      // A whole number only in the lane that has this class.
      slot_[v] = static_cast<float>(static_cast<int>(bits[v]) - slots.lane) *
                 __int_as_float((127 - log2_of(slots.lanes)) << 23);
    });
  }

  [[nodiscard]] __device__ __forceinline__ bool counts(int v) const { return counts_[v]; }
  [[nodiscard]] __device__ __forceinline__ bool counts(int /*v*/, int /*k*/) const { return true; }
  [[nodiscard]] __device__ __forceinline__ float t(int v, int k) const {
    return slot_[v] == static_cast<float>(k) ? 1.0F : 0.0F;
  }

  // Some class for a label that is none, so that it can index memory.
  [[nodiscard]] __device__ __forceinline__ int class_at(int v, int classes) const {
    return static_cast<int>(min(label_[v], classes - 1U));
  }

  bool has_stray = false;  // a label that is neither a class nor ignored

 private:
  unsigned label_[Slots::V];
  float slot_[Slots::V];
  bool counts_[Slots::V];
};

template <class Slots>
class DenseTarget {
 public:
  __device__ __forceinline__ DenseTarget(const OverlapLoss& problem, const LabelCodes& codes,
                                         const Slots& slots, const Tile& tile, int position,
                                         int positions)
      : ignored_(codes.ignored_value) {
    unrolled<Slots::V>([&](int v) { inside_[v] = position + v * slots.position_step < positions; });
    if (is_floating(problem.target.type)) {
      slots.load(tile, position, 0, t_, static_cast<DType>(problem.target.type));
    } else {
      with_integer(problem.target.type, [&](auto type) {
        slots.load(tile, position, 0, t_, [](const char* at) {
          return static_cast<float>(*reinterpret_cast<const decltype(type)*>(at));
        });
      });
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool counts(int v) const { return inside_[v]; }
  [[nodiscard]] __device__ __forceinline__ bool counts(int v, int k) const {
    return t_[v][k] != ignored_;
  }
  [[nodiscard]] __device__ __forceinline__ float t(int v, int k) const { return t_[v][k]; }

  static constexpr bool has_stray = false;

 private:
  typename Slots::Values t_;
  bool inside_[Slots::V];
  float ignored_;
};

// A block's tiles, of which all but one stage's are on their way at any time.
class LossStream {
 public:
  __device__ __forceinline__ LossStream(const OverlapLoss& problem, const LossTiling& tiling)
      : tiling_(tiling), room_(computed_once(shared_address(shared_memory()))) {
    const unsigned block = tiling.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    sample = block / tiling.pieces;
    piece = block - sample * tiling.pieces;
    const unsigned later = (tiling.tiles - 1 - piece) / tiling.pieces * tiling.pieces;
    first_tile_ = tiling.reversed ? piece + later : piece;
    last_positions_ = static_cast<int>(problem.positions -
                                       std::int64_t{tiling.tiles - 1} * tiling.tile_positions);
#pragma unroll 1
    for (int stage = 0; stage < tiling.stages - 1; ++stage)
      start_loading(first_tile_ + stage * step(), stage);
  }

  // Calls body(input tile, target tile, their number, their positions) after a barrier.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    int stage = 0;
#pragma unroll 1
    for (unsigned tile = first_tile_; tile < tiling_.tiles; tile += step()) {
      await_copy_groups(tiling_.stages - 2);
      __syncthreads();
      start_loading(tile + (tiling_.stages - 1) * step(),
                    (stage == 0 ? tiling_.stages : stage) - 1);
      with_tiles(tile, stage, body);
      stage = stage + 1 == tiling_.stages ? 0 : stage + 1;
    }
  }

  // Of any operand, `room` bytes into shared memory.
  [[nodiscard]] __device__ __forceinline__ Tile tile_of(const TileLayout& layout, unsigned tile,
                                                        int room) const {
    return {layout, room_ + room,
            tile_offset(layout, sample, std::uint64_t{tile} * tiling_.tile_positions)};
  }

  unsigned sample;
  unsigned piece;

 private:
  // Going down, the tile before the first wraps around to one past the last.
  [[nodiscard]] __device__ __forceinline__ int step() const {
    return tiling_.reversed ? -tiling_.pieces : tiling_.pieces;
  }

  template <class Body>
  __device__ __forceinline__ void with_tiles(unsigned tile, int stage, Body body) const {
    const int room = stage * tiling_.stage_bytes();
    body(tile_of(tiling_.input, tile, room),
         tile_of(tiling_.target, tile, room + tiling_.input.shared_bytes), tile,
         tile + 1 == tiling_.tiles ? last_positions_ : static_cast<int>(tiling_.tile_positions));
  }

  __device__ __forceinline__ void start_loading(unsigned tile, int stage) const {
    if (tile < tiling_.tiles) {
      with_tiles(tile, stage, [](const Tile& input, const Tile& target, unsigned, int positions) {
        input.start_loading(positions);
        target.start_loading(positions);
      });
    }
    close_copy_group();
  }

  const LossTiling& tiling_;
  unsigned room_;
  unsigned first_tile_;
  int last_positions_;
};

// Calls body(variant's index, LossKernel), both as constants.
template <class Body>
void with_loss_kernel(const OverlapLoss& problem, const plan::LossPlan& plan, Body&& body) {
  with_index<plan::kLossVariants.size()>(plan.variant, [&](auto index) {
    using enum LossKernel;
    if (!problem.target.is_labels) return body(index, std::integral_constant<LossKernel, dense>{});
    if (problem.cross_entropy.is_added)
      return body(index, std::integral_constant<LossKernel, labels_with_entropy>{});
    body(index, std::integral_constant<LossKernel, labels>{});
  });
}

template <class Slots, LossKernel kKernel>
using Targets = std::conditional_t<kKernel == LossKernel::dense, DenseTarget<Slots>, Labels<Slots>>;

inline Launch loss_launch(const OverlapLoss& problem, const plan::LossPlan& plan) {
  return {.grid = dim3(problem.samples * plan.tiling.pieces),
          .block = dim3(plan.threads),
          .shared_bytes = plan.shared_bytes,
          .overlaps = plan.overlaps_launches};
}

}  // namespace foldnorm::cuda
