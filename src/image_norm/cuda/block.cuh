// A block's place in an image norm, and how its threads' statistics are joined.
// image_norm/plan/plan.h has the terms.
#pragma once

#include "common/cuda/arithmetic.cuh"
#include "common/cuda/segments.cuh"
#include "image_norm/plan/plan.h"

namespace foldnorm::cuda {

using plan::ImageTiling;
using plan::Step;

template <int kGrain, bool kBackward>
class ImageBlock {
 public:
  static constexpr int kChannels = plan::kGrains[kGrain].channels;
  static constexpr int kPositions = plan::kGrains[kGrain].positions;
  static constexpr int kRun = kChannels * kPositions;

  __device__ __forceinline__ explicit ImageBlock(const ImageTiling& tiling) : tiling(tiling) {
    const unsigned block = tiling.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned unit = block / tiling.by_pieces;
    piece = block - unit * tiling.pieces;
    sample_block_ = unit / tiling.by_layers;
    layer = unit - sample_block_ * tiling.layers;
    sample = sample_block_ * tiling.turns;

    const unsigned outer = threadIdx.x / tiling.inner;
    const unsigned inner =
        threadIdx.x - outer * (tiling.slots_first ? tiling.slots : tiling.walkers);
    is_idle = threadIdx.x >= tiling.slots * tiling.walkers;
    slot = tiling.slots_first ? inner : min(outer, tiling.slots - 1);
    walker = tiling.slots_first ? outer : inner;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_cluster() const {
    return tiling.mail.length > 1;
  }

  // Every thread calls this, and later uses the fold, join() or leave_cluster(), once.
  [[nodiscard]] __device__ __forceinline__ TeamFold enter_cluster() const {
    return {shared_memory(), is_cluster() ? static_cast<int>(tiling.pieces) : 1};
  }

  __device__ __forceinline__ void leave_cluster() const {
    if (is_cluster()) await_open_mailboxes();
  }

  [[nodiscard]] __device__ __forceinline__ int channel(int j) const {
    return layer * tiling.channels + slot * kChannels + j;
  }

  template <class Math>
  __device__ __forceinline__ void load_parameters(const Math& math,
                                                  ChannelTerms<float> (&terms)[kChannels]) const {
    if constexpr (kChannels == 1) {
      terms[0] = math.parameters(sample, channel(0));
    } else {
      const ImageNorm& problem = math.args.problem;
      const float4 weight = Gpu::read_four(problem.weight, channel(0), kNoWeight);
      const float4 bias =
          Math::kUsesBias ? Gpu::read_four(problem.bias, channel(0), kNoBias) : float4{};
      const float4 v = Math::kUsesV ? Gpu::read_four(problem.v, channel(0), 1) : float4{};
      terms[0] = math.in_channel({weight.x, bias.x, v.x}, channel(0));
      terms[1] = math.in_channel({weight.y, bias.y, v.y}, channel(1));
      terms[2] = math.in_channel({weight.z, bias.z, v.z}, channel(2));
      terms[3] = math.in_channel({weight.w, bias.w, v.w}, channel(3));
      if constexpr (Math::kHasSides) {
        const float4 before = Gpu::read_four(in_sample(problem.input_bias, sample), channel(0), 0);
        const float4 scale = Gpu::read_four(in_sample(problem.scale, sample), channel(0), 0);
        const float4 shift = Gpu::read_four(in_sample(problem.shift, sample), channel(0), kNoBias);
        terms[0] = Math::with_sides(terms[0], before.x, scale.x, shift.x);
        terms[1] = Math::with_sides(terms[1], before.y, scale.y, shift.y);
        terms[2] = Math::with_sides(terms[2], before.z, scale.z, shift.z);
        terms[3] = Math::with_sides(terms[3], before.w, scale.w, shift.w);
      }
    }
  }

  // For a pass after the statistics are known.
  template <class Math>
  __device__ __forceinline__ void load_terms(const Math& math,
                                             ChannelTerms<float> (&terms)[kChannels]) const {
    const std::int64_t first = first_group(math.groups_in_sample());
    GroupScale groups[kChannels];
    unrolled<kChannels>([&](int j) { groups[j] = math.saved(first + group_in_layer(j)); });
    load_parameters(math, terms);
    unrolled<kChannels>([&](int j) { terms[j] = math.in_group(terms[j], groups[j]); });
  }

  // Adds the table, folded by channel, to this block's partial sums.
  __device__ __forceinline__ void keep_channels(Partial<Sums<4>>* partials,
                                                bool is_first_turn) const {
    __syncthreads();
    Partial<Sums<4>>* own = partials + first_partial(tiling.channels);
    fold_segments<Sums<4>>(
        table(), tiling.by_channel, [&](int channel, int lane, const Sums<4>& total) {
          if (lane != 0) return;
          own[channel] = {is_first_turn ? total : merge(own[channel].entry, total)};
        });
  }

  [[nodiscard]] __device__ __forceinline__ unsigned group_in_layer(int j) const {
    return (slot * kChannels + j) / tiling.by_group_channels;
  }

  // Counted through all samples.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_group(unsigned groups) const {
    return std::uint64_t{sample} * groups + layer * tiling.channels / tiling.by_group_channels;
  }

  // Among the partial statistics, of which each block has `count`.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_partial(unsigned count) const {
    return std::uint64_t{(sample_block_ * tiling.pieces + piece) * tiling.layers + layer} * count;
  }

  [[nodiscard]] __device__ __forceinline__ float4* table() const {
    return slots_at(tiling.rooms.table);
  }

  // Puts entry(j) of N for this thread's slot into the table. A barrier must follow.
  template <int N, class Entry>
  __device__ __forceinline__ void fill_table(Entry entry) const {
    if (tiling.step == Step::fold) __syncthreads();  // it takes the place of the stages
    if (!is_idle) {
      const int first = slot * N * tiling.walkers + walker;
      float4* own = table() + first + first / tiling.by_group.gaps;
      unrolled<N>([&](int j) { own[j * tiling.walkers] = to_slot(entry(j)); });
    }
  }

  // Folds the table and the cluster's other pieces by group. One thread for each calls
  // finish(group in the layer, total), and total() then gives what that returned.
  template <class Entry, class Finish>
  __device__ __forceinline__ void join(Finish finish) const {
    __syncthreads();
    if (is_cluster()) exchange<Entry>();
    fold_segments<Entry>(is_cluster() ? slots_at(kPackBytes) : table(),
                         is_cluster() ? tiling.mail : tiling.by_group,
                         [&](int group, int lane, const Entry& total) {
                           if (lane == 0)
                             slots_at(tiling.rooms.totals)[group] = to_slot(finish(group, total));
                         });
    __syncthreads();
  }

  template <class Total>
  [[nodiscard]] __device__ __forceinline__ Total total(int j) const {
    return from_slot<Total>(slots_at(tiling.rooms.totals)[group_in_layer(j)]);
  }

  const ImageTiling& tiling;
  unsigned sample;
  unsigned layer;
  unsigned piece;
  unsigned slot;
  unsigned walker;
  bool is_idle;

 private:
  static __device__ __forceinline__ std::uint64_t* barrier() {
    return reinterpret_cast<std::uint64_t*>(shared_memory());
  }

  // Mails this piece's total of each part of a group to every piece, and waits for all theirs.
  template <class Entry>
  __device__ __forceinline__ void exchange() const {
    await_open_mailboxes();
    if (threadIdx.x == 0)
      expect_mail(barrier(), tiling.mail.count * tiling.mail.length * sizeof(float4));
    fold_segments<Entry>(table(), tiling.by_group, [&](int part, int lane, const Entry& total) {
      const unsigned to = shared_address(slots_at(kPackBytes) + part * tiling.pieces + piece);
#pragma unroll 1
      for (int rank = lane; rank < tiling.pieces; rank += tiling.by_group.lanes)
        send_mail(address_in(rank, to), to_slot(total),
                  address_in(rank, shared_address(barrier())));
    });
    // Only the warps that fold the mail wait for it. The others would spin in their way.
    if (threadIdx.x / kWarp * kWarp < tiling.mail.count * tiling.mail.lanes)
      await_mail(shared_address(barrier()), 0);
  }

  unsigned sample_block_;
};

}  // namespace foldnorm::cuda
