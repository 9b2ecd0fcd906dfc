// A block's piece of an image, in tiles that pass through shared memory. Any dtypes and alignment.
//
// The fold goes up through the tiles and the map comes back down, so it starts on those that are
// still in shared memory, and goes on with those that L2 took last.
#pragma once

#include "common/cuda/batches.cuh"
#include "image_norm/cuda/block.cuh"

namespace foldnorm::cuda {

template <int kGrain, bool kBackward>
class SharedTile {
 public:
  using Block = ImageBlock<kGrain, kBackward>;
  static constexpr bool kHolds = false;
  static constexpr int kRegisters = plan::kGrains[kGrain].shared_tile_registers[kBackward ? 1 : 0];

  // Starts loading.
  __device__ __forceinline__ SharedTile(const Block& block, const ConstVolume& input,
                                        const ConstVolume& incoming)
      : block_(block),
        tiling_(block.tiling),
        input_(input),
        incoming_(incoming),
        tiles_(min(tiling_.piece_tiles, tiling_.tiles - block.piece * tiling_.piece_tiles)) {
#pragma unroll 1
    for (unsigned i = 0; i < tiling_.stages; ++i) {
      const unsigned tile = tiling_.step == Step::map ? tiles_ - 1 - i : i;
      if (i < tiles_) start_loading(tile, stage_of(tile));
      close_copy_group();
    }
  }

  __device__ __forceinline__ auto moments() const {
    RunningMoments<Block::kChannels> moments;
    sweep(1, [&](unsigned tile, int room) {
      walk(tile, room,
           [&](const auto& x, const auto& /*grad*/, int /*position*/) { moments.add(x); });
    });
    return moments;
  }

  // Calls add(gate's tag, channel in the slot, x, incoming gradient) for each element.
  template <class Gates, class Add>
  __device__ __forceinline__ void fold(Gate gate, Add add) const {
    sweep(1, [&](unsigned tile, int room) {
      walk(tile, room, [&](auto& x, const auto& grad, int /*position*/) {
        replace<Gates>(gate, x, grad, add);
      });
    });
  }

  // Writes finish(channel in the slot, x, gated), where `gated` is what through() returns for the
  // arguments of fold()'s add().
  template <class Gates, class Through, class Finish>
  __device__ __forceinline__ void map(Gate gate, const Volume& result, Through through,
                                      Finish finish) const {
    sweep(-1, [&](unsigned tile, int room) {
      const int result_room = tiling_.rooms.result;
      const bool is_staged = result_room != plan::ImageRooms::kUnstaged;
      const Tile staged = tile_of(tiling_.result, tile,
                                  result_room == plan::ImageRooms::kInPlace ? room : result_room);
      const unsigned channel = block_.slot * Block::kChannels;
      char* first = is_staged
                        ? staged.at(0, channel)
                        : staged.global() + channel * result.strides[1] * size_of(result.dtype);
      const std::int64_t step = is_staged ? tiling_.result.item_step : tiling_.result.item_stride;
      walk(tile, room, [&](auto& x, const auto& grad, int position) {
        replace<Gates>(gate, x, grad, [&](auto tag, int j, float value, float incoming) {
          return finish(j, value, through(tag, j, value, incoming));
        });
        x.store(first + position * step, position_step() * step, result.dtype);
      });
      if (is_staged) {
        __syncthreads();
        staged.store(positions_in(tile));
      }
    });
  }

 private:
  // As many elements as the registers allow.
  static constexpr int kBatch = Block::kRun == 1 ? 7 : kBackward ? 2 : 4;

  template <class Gates, class AnyBatch, class Change>
  static __device__ __forceinline__ void replace(Gate gate, AnyBatch& x, const AnyBatch& grad,
                                                 Change change) {
    with_gate(Gates{}, gate, [&](auto tag) {
      x.for_each([&](int k, int j) {
        x.value[k][j] = change(tag, j % Block::kChannels, x.value[k][j], grad.value[k][j]);
      });
    });
  }

  [[nodiscard]] __device__ __forceinline__ int position_step() const {
    return tiling_.walkers * Block::kPositions;
  }
  [[nodiscard]] __device__ __forceinline__ unsigned in_sample(unsigned tile) const {
    return block_.piece * tiling_.piece_tiles + tile;
  }
  [[nodiscard]] __device__ __forceinline__ int positions_in(unsigned tile) const {
    return in_sample(tile) + 1 == tiling_.tiles ? tiling_.last_positions : tiling_.tile_positions;
  }

  // Where the tile's stage starts in shared memory.
  [[nodiscard]] __device__ __forceinline__ int stage_of(unsigned tile) const {
    const int stage = tiling_.stages == 3 ? tile % 3 : tile & (tiling_.stages - 1);
    return tiling_.rooms.stages + stage * tiling_.stage_bytes();
  }

  [[nodiscard]] __device__ __forceinline__ Tile tile_of(const TileLayout& layout, unsigned tile,
                                                        int room) const {
    return {layout, shared_address(shared_memory()) + room,
            tile_offset(layout, block_.sample,
                        std::uint64_t{in_sample(tile)} * tiling_.tile_positions) +
                block_.layer * layout.layer_stride};
  }

  __device__ __forceinline__ void start_loading(unsigned tile, int room) const {
    tile_of(tiling_.input, tile, room).start_loading(positions_in(tile));
    if constexpr (kBackward) {
      tile_of(tiling_.incoming, tile, room + tiling_.input.shared_bytes)
          .start_loading(positions_in(tile));
    }
  }

  // Calls body(tile, its stage) going up or down, with the next tiles on their way.
  template <class Body>
  __device__ __forceinline__ void sweep(int direction, Body body) const {
#pragma unroll 1
    for (unsigned tile = direction > 0 ? 0 : tiles_ - 1; tile < tiles_; tile += direction) {
      await_copy_groups(tiling_.stages - 1);
      __syncthreads();
      const int room = stage_of(tile);
      body(tile, room);
      if (const unsigned next = tile + direction * tiling_.stages; next < tiles_) {
        __syncthreads();
        start_loading(next, room);
      }
      close_copy_group();
    }
  }

  // Calls body(x, incoming gradient, first position) on batches.
  template <class Body>
  __device__ __forceinline__ void walk(unsigned tile, int room, Body body) const {
    const int channel = block_.slot * Block::kChannels;
    const unsigned of_x = tile_of(tiling_.input, tile, room).address(0, channel);
    const unsigned of_grad =
        kBackward
            ? tile_of(tiling_.incoming, tile, room + tiling_.input.shared_bytes).address(0, channel)
            : 0;
    const int step = position_step();
    for_each_batch<kBatch, Block::kRun>(
        block_.walker * Block::kPositions, step, block_.is_idle ? 0 : positions_in(tile),
        [&](auto x, int position) {
          auto grad = x;
          x.load(of_x + position * tiling_.input.item_step, step * tiling_.input.item_step,
                 input_.dtype);
          if constexpr (kBackward) {
            grad.load(of_grad + position * tiling_.incoming.item_step,
                      step * tiling_.incoming.item_step, incoming_.dtype);
          }
          body(x, grad, position);
        });
  }

  const Block& block_;
  const ImageTiling& tiling_;
  const ConstVolume& input_;
  const ConstVolume& incoming_;
  unsigned tiles_;
};

}  // namespace foldnorm::cuda
