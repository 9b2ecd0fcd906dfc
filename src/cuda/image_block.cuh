// How the image norms' kernels go through a block's piece. plan/image_norm.h has the terms.
//
// The fold goes up through the tiles and the map comes back down, so it starts on those that are
// still in shared memory, and goes on with those that L2 took last.
#pragma once

#include "cuda/arithmetic.cuh"
#include "cuda/batches.cuh"
#include "cuda/segments.cuh"

namespace foldnorm::cuda {

using plan::ImageRooms;
using plan::ImageTiling;
using plan::Step;

template <int kGrain, bool kBackward>
class ImageBlock {
 public:
  static constexpr int kChannels = plan::kGrains[kGrain].channels;
  static constexpr int kPositions = plan::kGrains[kGrain].positions;
  static constexpr int kRun = kChannels * kPositions;
  // As many elements as the registers allow.
  static constexpr int kBatch = kBackward && kRun > 1 ? 2 : 4;

  __device__ __forceinline__ explicit ImageBlock(const ImageTiling& tiling) : tiling_(tiling) {
    // A map of its own starts on what the fold read last, and so does a backward pass.
    const bool reversed = (tiling.step == Step::map) != kBackward && !is_cluster();
    const unsigned block = reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned unit = block / tiling.pieces;
    piece = block - unit * tiling.pieces;
    const unsigned sample_block = unit / tiling.layers;
    layer_ = unit - sample_block * tiling.layers;
    sample = std::int64_t{sample_block} * tiling.turns;
    partials_row = std::int64_t{sample_block} * tiling.pieces + piece;
    tiles_ = min(tiling.piece_tiles, static_cast<int>(tiling.tiles - piece * tiling.piece_tiles));

    const int outer = static_cast<int>(threadIdx.x) / tiling.inner;
    const int inner = threadIdx.x - outer * (tiling.slots_first ? tiling.slots : tiling.walkers);
    is_idle_ = threadIdx.x >= tiling.slots * tiling.walkers;
    slot_ = tiling.slots_first ? inner : min(outer, tiling.slots - 1);
    walker_ = tiling.slots_first ? outer : inner;
  }

  // Before the first sweep of each turn.
  __device__ __forceinline__ void start_loading() const {
#pragma unroll 1
    for (int i = 0; i < tiling_.stages; ++i) {
      const int tile = tiling_.step == Step::map ? tiles_ - 1 - i : i;
      if (i < tiles_) start_loading(tile, stage_of(tile));
      close_copy_group();
    }
    if (is_cluster()) open_mailboxes(barrier(), threadIdx.x == 0);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_cluster() const {
    return tiling_.step == Step::whole && tiling_.pieces > 1;
  }
  [[nodiscard]] __device__ __forceinline__ int layer() const { return layer_; }
  [[nodiscard]] __device__ __forceinline__ int channel(int j) const {
    return layer_ * tiling_.channels + slot_ * kChannels + j;
  }
  [[nodiscard]] __device__ __forceinline__ int group_in_layer(int j) const {
    return (slot_ * kChannels + j) / tiling_.group_of_channel;
  }
  // Counted through all samples.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_group(int groups) const {
    return sample * groups +
           layer_ * tiling_.channels / static_cast<unsigned>(tiling_.group_channels);
  }

  // Calls add(x, incoming gradient) on batches. The second has values only in a backward pass.
  template <class Add>
  __device__ __forceinline__ void fold(DType dtype, DType incoming_dtype, Add add) const {
    sweep(1, [&](int tile, int room) {
      walk(tile, room, dtype, incoming_dtype,
           [&](auto& x, const auto& incoming, int /*position*/) { add(x, incoming); });
    });
  }

  // The same, but change() replaces x with the result.
  template <class Change>
  __device__ __forceinline__ void map(DType dtype, DType incoming_dtype, const Volume& result,
                                      Change change) const {
    sweep(-1, [&](int tile, int room) {
      const int result_room = tiling_.rooms.result;
      const bool is_staged = result_room != ImageRooms::kUnstaged;
      const Tile staged =
          tile_of(tiling_.result, tile, result_room == ImageRooms::kInPlace ? room : result_room);
      char* first = is_staged ? staged.at(0, slot_ * kChannels)
                              : staged.global() +
                                    slot_ * kChannels * result.strides[1] * size_of(result.dtype);
      const std::int64_t step = is_staged ? tiling_.result.item_step : tiling_.result.item_stride;
      walk(tile, room, dtype, incoming_dtype, [&](auto& x, const auto& incoming, int position) {
        change(x, incoming);
        x.store(first + position * step, position_step() * step, result.dtype);
      });
      if (is_staged) {
        __syncthreads();
        staged.store(positions_in(tile));
      }
    });
  }

  // Puts entry(j) of N for this thread's slot into the table. Ends with a barrier.
  template <int N, class Entry>
  __device__ __forceinline__ void fill_table(Entry entry) const {
    if (tiling_.step == Step::fold) __syncthreads();  // it takes the place of the stages
    if (!is_idle_) {
      unrolled<N>([&](int j) {
        put_entry(table(), tiling_.by_group, (slot_ * N + j) * tiling_.walkers + walker_, entry(j));
      });
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ float4* table() const {
    return slots_at(tiling_.rooms.table);
  }

  // Folds the table and the cluster's other pieces by group. One thread for each calls
  // finish(group in the layer, total), and total() then gives what that returned.
  template <class Entry, class Finish>
  __device__ __forceinline__ void join(Finish finish) const {
    const float4* entries = table();
    if (is_cluster()) {
      exchange<Entry>();
      entries = slots_at(kPackBytes);
    }
    fold_segments<Entry>(entries, is_cluster() ? tiling_.mail : tiling_.by_group,
                         [&](int group, int lane, const Entry& total) {
                           if (lane == 0)
                             slots_at(tiling_.rooms.totals)[group] = to_slot(finish(group, total));
                         });
    __syncthreads();
  }

  template <class Total>
  [[nodiscard]] __device__ __forceinline__ Total total(int j) const {
    return from_slot<Total>(slots_at(tiling_.rooms.totals)[group_in_layer(j)]);
  }

  std::int64_t sample;
  std::int64_t partials_row;
  unsigned piece;

 private:
  static __device__ __forceinline__ std::uint64_t* barrier() {
    return reinterpret_cast<std::uint64_t*>(shared_memory());
  }
  [[nodiscard]] __device__ __forceinline__ int position_step() const {
    return tiling_.walkers * kPositions;
  }
  [[nodiscard]] __device__ __forceinline__ unsigned in_sample(int tile) const {
    return piece * tiling_.piece_tiles + tile;
  }
  [[nodiscard]] __device__ __forceinline__ int positions_in(int tile) const {
    return in_sample(tile) + 1 == tiling_.tiles ? tiling_.last_positions : tiling_.tile_positions;
  }

  // Where the tile's stage starts in shared memory.
  [[nodiscard]] __device__ __forceinline__ int stage_of(int tile) const {
    const int stage = tiling_.stages == 3 ? tile % 3U : tile & (tiling_.stages - 1);
    return tiling_.rooms.stages + stage * tiling_.stage_bytes();
  }

  [[nodiscard]] __device__ __forceinline__ Tile tile_of(const TileLayout& layout, int tile,
                                                        int room) const {
    return {layout, shared_address(shared_memory()) + room,
            tile_offset(layout, sample, std::int64_t{in_sample(tile)} * tiling_.tile_positions) +
                layer_ * layout.layer_stride};
  }

  __device__ __forceinline__ void start_loading(int tile, int room) const {
    tile_of(tiling_.input, tile, room).start_loading(positions_in(tile));
    if constexpr (kBackward) {
      tile_of(tiling_.incoming, tile, room + tiling_.input.shared_bytes)
          .start_loading(positions_in(tile));
    }
  }

  // Calls body(tile, its stage) going up or down, with the next tiles on their way.
  template <class Body>
  __device__ __forceinline__ void sweep(int direction, Body body) const {
    const unsigned end = tiles_;
#pragma unroll 1
    for (unsigned tile = direction > 0 ? 0 : end - 1; tile < end; tile += direction) {
      await_copy_groups(tiling_.stages - 1);
      __syncthreads();
      const int room = stage_of(tile);
      body(tile, room);
      if (const unsigned next = tile + direction * tiling_.stages; next < end) {
        __syncthreads();
        start_loading(next, room);
      }
      close_copy_group();
    }
  }

  template <class Body>
  __device__ __forceinline__ void walk(int tile, int room, DType dtype, DType incoming_dtype,
                                       Body body) const {
    const unsigned of_x = tile_of(tiling_.input, tile, room).address(0, slot_ * kChannels);
    const unsigned of_incoming =
        kBackward ? tile_of(tiling_.incoming, tile, room + tiling_.input.shared_bytes)
                        .address(0, slot_ * kChannels)
                  : 0;
    const int step = position_step();
    for_each_batch<kBatch, kRun>(
        walker_ * kPositions, step, is_idle_ ? 0 : positions_in(tile), [&](auto x, int position) {
          auto incoming = x;
          x.load(of_x + position * tiling_.input.item_step, step * tiling_.input.item_step, dtype);
          if constexpr (kBackward) {
            incoming.load(of_incoming + position * tiling_.incoming.item_step,
                          step * tiling_.incoming.item_step, incoming_dtype);
          }
          body(x, incoming, position);
        });
  }

  // Mails this piece's total of each group to every piece, and waits for all theirs.
  template <class Entry>
  __device__ __forceinline__ void exchange() const {
    await_open_mailboxes();
    if (threadIdx.x == 0)
      expect_mail(barrier(), tiling_.mail.count * tiling_.pieces * sizeof(float4));
    fold_segments<Entry>(table(), tiling_.by_group, [&](int group, int lane, const Entry& total) {
      const unsigned slot = shared_address(slots_at(kPackBytes) + group * tiling_.pieces + piece);
#pragma unroll 1
      for (int rank = lane; rank < tiling_.pieces; rank += tiling_.by_group.lanes) {
        send_mail(address_in(rank, slot), to_slot(total),
                  address_in(rank, shared_address(barrier())));
      }
    });
    await_mail(shared_address(barrier()), 0);
  }

  const ImageTiling& tiling_;
  int layer_;
  int tiles_;  // in this piece
  int slot_;
  int walker_;
  bool is_idle_;
};

// Calls body(grain's index as a constant, the launch's shape).
template <class Body>
void with_image_kernel(const plan::ImagePass& pass, bool overlaps, Body&& body) {
  with_index<plan::kGrains.size()>(pass.grain, [&](auto grain) {
    body(grain, Launch{.grid = dim3(pass.blocks),
                       .block = dim3(pass.threads),
                       .cluster = dim3(pass.cluster),
                       .shared_bytes = pass.shared_bytes,
                       .overlaps = overlaps});
  });
}

}  // namespace foldnorm::cuda
