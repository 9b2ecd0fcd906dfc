// The staged skeleton: a team keeps its columns and walks down many rows, the next of which are
// already on their way into shared memory. What belongs to a column, such as a weight or the sum
// of its gradient, stays in registers.
//
// An Op is built from (args, step, slice, stager) and has:
//   Args, Statistic         its arguments, and what a row folds into
//   input(args, i)          the i-th of its kInputs operands, which may be absent
//   look_ahead(row)         starts loading what it needs of the next row beside those
//   load(row, buffer_of)    takes the row from shared memory
//   fold()                  returns the thread's Statistic
//   map(row, total, buffer_of)
//   finish(row_block)       after the last row
#pragma once

#include "cuda/row_norm_kernels.h"
#include "cuda/stagers.cuh"

namespace foldnorm::cuda {

// The grid is pieces by row blocks. Row blocks take turns, so the card moves through memory as one.
__device__ __forceinline__ unsigned own_piece(const plan::RowPass& pass) {
  return pass.reversed && pass.geometry.cluster == 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

template <class Op, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    staged_rows(const __grid_constant__ typename Op::Args args,
                const __grid_constant__ StagedStep step, int turns, float inverse_width) {
  using Statistic = typename Op::Statistic;
  const plan::RowPass& pass = step.pass;
  const plan::Staging& staging = pass.staging;
  let_next_kernel_start();
  if (step.order == Order::after) await_previous_kernel();

  const unsigned piece = own_piece(pass);
  const typename Op::Stager::Columns slice(args.width, pass.geometry.packs, piece);
  const typename Op::Stager stager(slice, pass, args.rows, args.width);
  const auto row_of = [&](int turn) {
    const std::int64_t rows_in_turn = gridDim.y * blockDim.y;
    return (pass.reversed ? turns - 1 - turn : turn) * rows_in_turn +
           (blockIdx.y * blockDim.y + threadIdx.y);
  };
  const auto buffer = [&](int stage, int input) {
    return shared_memory() + stage * staging.stage_bytes + staging.input_offset[input];
  };
  const auto fetch = [&](int turn, int stage) {
    if (turn < turns) {
      const std::int64_t row = computed_once(row_of(turn));
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        if (Op::input(args, i).data != nullptr)
          stager.fetch(Op::input(args, i), row, buffer(stage, i));
      }
    }
    close_copy_group();
  };

#pragma unroll 1
  for (int stage = 0; stage < staging.stages; ++stage) fetch(stage, stage);
  Op op(args, step, slice, stager, inverse_width);
  auto* statistics = static_cast<float4*>(step.statistics);
  Statistic next_total = {};
  const auto look_ahead = [&](int turn) {
    const std::int64_t row = row_of(turn);
    if (turn >= turns || row >= args.rows) return;
    op.look_ahead(row);
    if (step.phase == Phase::map && statistics != nullptr)
      next_total = from_slot<Statistic>(statistics[row]);
  };
  look_ahead(0);
  TeamFold fold(shared_memory() + staging.fold_offset, pass.geometry.cluster);

  int stage = 0;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const std::int64_t row = row_of(turn);
    const auto buffer_of = [&](int input) { return buffer(stage, input); };
    await_copy_groups(staging.stages - 1);
    stager.sync();
    op.load(row, buffer_of);
    Statistic total = next_total;
    look_ahead(turn + 1);

    if (step.phase != Phase::map) total = op.fold();
    if (step.phase == Phase::fold) {
      total = fold_lanes(total, team_lanes());
      const unsigned warps = ceil_div(blockDim.x, kWarp);
      if (threadIdx.x % kWarp == 0 && row < args.rows) {
        statistics[(row * gridDim.x + piece) * warps + threadIdx.x / kWarp] = to_slot(total);
      }
    } else {
      if (step.phase == Phase::whole) total = fold(total);
      op.map(row, total, buffer_of);
    }
    stager.sync();
    fetch(turn + staging.stages, stage);
    stage = stage + 1 == staging.stages ? 0 : stage + 1;
  }
  op.finish(piece);
  // Later work waits for this kernel alone, so it must not end before the one beside it.
  if (step.order == Order::beside) await_previous_kernel();
}

// Launches Op<Math, Stager> in the variant that the plan chose from kVariants.
template <template <class, class> class Op, const auto& kVariants, class Args>
void launch_staged_rows(const Args& args, const StagedStep& step, const Context& context) {
  const plan::RowPass& pass = step.pass;
  const Geometry& geometry = pass.geometry;
  const Launch shape = {.grid = dim3(geometry.pieces, geometry.row_blocks),
                        .block = dim3(geometry.threads, geometry.teams),
                        .cluster = dim3(geometry.cluster),
                        .shared_bytes = pass.shared_bytes,
                        .overlaps = step.order != Order::first};
  const auto turns = static_cast<int>(ceil_div(args.rows, geometry.row_blocks * geometry.teams));
  with_norm(args.norm, [&](auto math) {
    with_index<kVariants.size()>(pass.variant, [&](auto index) {
      static constexpr int kHolds = kVariants[decltype(index)::value].holds;
      static constexpr int kMaxThreads = kVariants[decltype(index)::value].max_threads;
      const auto launch_with = [&](auto stager) {
        launch<staged_rows<Op<decltype(math), typename decltype(stager)::type>, kMaxThreads>>(
            shape, context, args, step, turns, inverse_of(args.width));
      };
      if (!pass.staging.general) {
        with_dtype(args.input.dtype, [&](auto tag) {
          launch_with(std::type_identity<AlignedStager<decltype(tag)::value, kHolds>>{});
        });
      } else if (pass.pack == 4) {
        launch_with(std::type_identity<GeneralStager<4, kHolds>>{});
      } else {
        launch_with(std::type_identity<GeneralStager<8, kHolds>>{});
      }
    });
  });
}

// A thread's columns of a parameter, plus `offset`; or `absent` for each if there is none.
template <class AnySlice>
__device__ __forceinline__ void load_parameter(const AnySlice& slice, const ConstVector& vector,
                                               float offset, float absent, float* values) {
  constexpr int N = AnySlice::kPack;
  slice.for_all([&](int i) { values[i] = absent; });
  if (vector.data == nullptr) return;
  with_dtype(vector.dtype, [&](auto tag) {
    constexpr DType P = decltype(tag)::value;
    const char* own = static_cast<const char*>(vector.data) + slice.first * kSizeOf<P>;
    if (misalignment(vector.data) == 0 && slice.count % N == 0) {
      // All loads come before any use, so that they are in flight together.
      Pack<P, N> packs[AnySlice::kPacks];
      slice.for_each_pack(
          [&](int k) { packs[k] = Pack<P, N>::load(own + k * slice.step * kSizeOf<P>); });
      slice.for_each_pack([&](int k) { packs[k].unpack(values + k * N); });
    } else {
      slice.for_all([&](int i) {
        if (i < slice.count)
          values[i] = load_element<P>(own + i / N * slice.step * kSizeOf<P>, i % N);
      });
    }
  });
  slice.for_all([&](int i) { values[i] += offset; });
}

}  // namespace foldnorm::cuda
