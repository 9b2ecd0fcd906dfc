// A block's piece of an image, held in registers: one tile, of aligned operands with one dtype and
// the same strides. It does what SharedTile does in half the instructions. The backward pass keeps
// what came through the gate in shared memory, and does not work it out again.
#pragma once

#include "common/cuda/batches.cuh"
#include "image_norm/cuda/block.cuh"

namespace foldnorm::cuda {

template <int kGrain, bool kBackward, DType D>
class RegisterTile {
 public:
  using Block = ImageBlock<kGrain, kBackward>;
  static constexpr bool kHolds = true;
  static constexpr int kRegisters =
      plan::register_tile_registers(plan::kGrains[kGrain], kBackward, kSizeOf<D>);

  // Starts loading.
  __device__ __forceinline__ RegisterTile(const Block& block, const ConstVolume& input,
                                          const ConstVolume& incoming)
      : gated_(slots_at(block.tiling.rooms.stages) + threadIdx.x),
        step_(block.tiling.register_tile_step) {
    const ImageTiling& tiling = block.tiling;
    const unsigned position = block.walker * Block::kPositions;
    const unsigned positions =
        block.piece + 1 == tiling.tiles ? tiling.last_positions : tiling.tile_positions;
    runs_ = (positions / Block::kPositions + tiling.walkers - 1 - block.walker) / tiling.by_walkers;
    if (block.is_idle) runs_ = 0;
    const std::uint64_t along = std::uint64_t{block.piece} * tiling.tile_positions + position;
    const unsigned channel = block.channel(0);
    offset_ = (block.sample * input.strides[0] + (Block::kChannels == 1
                                                      ? channel * input.strides[1] + along
                                                      : along * input.strides[2] + channel)) *
              kSizeOf<D>;
    const auto start = [&](const ConstVolume& from) {
      return computed_once(static_cast<const char*>(from.data) + offset_);
    };
    const char* x = start(input);
    const char* grad = kBackward ? start(incoming) : nullptr;
    x_[0] = {};
    for_each_run([&](int k) {
      x_[k] = Packed::load_global(x);
      x = computed_once(x + step_);
      if constexpr (kBackward) {
        grad_[k] = Packed::load_global(grad);
        grad = computed_once(grad + step_);
      }
    });
  }

  // Each element of a run starts a set of its own, which halves the steps of the longest chain.
  __device__ __forceinline__ auto moments() const {
    float pivots[4];
    float sums[4] = {};
    float squares[4] = {};
    x_[0].unpack(pivots);
    for_each_run([&](int k) {
      if (k == 0) return;
      x_[k].for_each(0, [&](int j, float value) {
        const float deviation = value - pivots[j];
        sums[j] += deviation;
        squares[j] = multiply_add(deviation, deviation, squares[j]);
      });
    });
    return RunningMoments<4>(static_cast<float>(runs_), pivots, sums, squares);
  }

  template <class Gates, class Add>
  __device__ __forceinline__ void fold(Gate gate, Add add) {
    with_gate(Gates{}, gate, [&](auto tag) {
      for_each_run([&](int k) {
        float gated[4];
        x_[k].for_each(0, [&](int j, float value) {
          gated[j] = add(tag, j % Block::kChannels, value, grad_[k][j]);
        });
        Floats::round(gated).store(gated_ + k * blockDim.x);
      });
    });
  }

  template <class Gates, class Through, class Finish>
  __device__ __forceinline__ void map(Gate gate, const Volume& result, Through through,
                                      Finish finish) {
    // Unpacking again takes fewer registers than keeping the floats.
    for (Packed& run : x_) {
      for (std::uint32_t& word : run.word) word = computed_once(word);
    }
    char* to = computed_once(static_cast<char*>(result.data) + offset_);
    with_gate(std::conditional_t<kBackward, GateList<>, Gates>{}, gate, [&](auto tag) {
      for_each_run([&](int k) {
        float values[4] = {};
        if constexpr (kBackward) Floats::load(gated_ + k * blockDim.x).unpack(values);
        x_[k].for_each(0, [&](int i, float value) {
          const int j = i % Block::kChannels;
          values[i] = finish(j, value, kBackward ? values[i] : through(tag, j, value, 0.0F));
        });
        Packed::round(values).store_global(to);
        to = computed_once(to + step_);
      });
    });
  }

 private:
  using Packed = Pack<D, 4>;
  using Floats = Pack<DType::float32>;
  static constexpr int kRuns = plan::kRegisterTileGrains;

  template <class Body>
  __device__ __forceinline__ void for_each_run(Body body) const {
    const int runs = computed_once(runs_);  // or the comparisons would be kept from pass to pass
#pragma unroll
    for (int k = 0; k < kRuns; ++k) {
      if (k >= runs) break;
      body(k);
    }
  }

  Packed x_[kRuns];
  Packed grad_[kRuns];
  float4* gated_;
  std::int64_t offset_;  // of the first run, in bytes
  unsigned step_;
  int runs_;
};

}  // namespace foldnorm::cuda
