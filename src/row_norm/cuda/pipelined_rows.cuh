// The pipelined skeleton: a team keeps its columns and walks down many rows, the next of which are
// already on their way into shared memory. What belongs to a column, such as a weight or the sum
// of its gradient, stays in registers.
//
// An Op is built from (args, step, slice, stager) and has:
//   Args, Statistic         its arguments, and what a row folds into
//   input(args, i)          the i-th of its kInputs operands, which may be absent
//   kEarlyInputs            how many of them may be overwritten before map()
//   kReducesInGrid          whether it has Phase::grid
//   look_ahead(row)         starts loading what it needs of the next row beside those
//   load(row, stage)        takes the row from shared memory
//   fold()                  returns the thread's Statistic
//   map(row, total, stage)
//   finish(piece)           after the last row
#pragma once

#include "row_norm/cuda/grid_reduction.cuh"
#include "row_norm/cuda/kernels.h"
#include "row_norm/cuda/stagers.cuh"

namespace foldnorm::cuda {

// The grid is pieces by row blocks. In each turn the teams take adjacent rows, so the card moves
// through memory as one.
struct Schedule {
  int turns;
  std::int64_t first_row;
  std::int64_t row_step;
  std::int64_t fetch_ahead;  // rows
};

__device__ __forceinline__ unsigned own_piece(const plan::RowPass& pass) {
  return pass.reversed && pass.geometry.cluster == 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Like the gradient of a sum. Every stage has the row once the first, partial turn is replaced.
__device__ __forceinline__ bool repeats_one_row(const ConstRows& rows) {
  return rows.stride == 0 && rows.group_rows == 0;
}

template <class Op, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    pipelined_rows(const __grid_constant__ typename Op::Args args,
                   const __grid_constant__ PipelinedStep step, Schedule schedule,
                   float inverse_width) {
  using Statistic = typename Op::Statistic;
  const plan::RowPass& pass = step.pass;
  const plan::Staging& staging = pass.staging;
  await_previous_kernel();
  if (step.phase == Phase::fold || step.partial_gradients != nullptr) let_next_kernel_start();

  const unsigned piece = own_piece(pass);
  const typename Op::Stager::Slice slice(args.width, pass.geometry.packs, piece);
  const typename Op::Stager stager(slice, pass, args.rows, args.width);
  const std::int64_t row_step = schedule.row_step;
  std::int64_t row = schedule.first_row + (blockIdx.y * blockDim.y + threadIdx.y);
  const auto stage_at = [&](int stage) { return shared_memory() + stage * staging.stage_bytes; };
  const auto fetch = [&](int turn, std::int64_t its_row, int stage, int first, int end) {
    if (turn >= schedule.turns) return;
    its_row = computed_once(its_row);
    unrolled<Op::kInputs>([&](int i) {
      if (i < first || i >= end || Op::input(args, i).data == nullptr) return;
      if (Op::Stager::kGeneral && turn > staging.stages && repeats_one_row(Op::input(args, i)))
        return;
      stager.fetch(Op::input(args, i), its_row, staging.inputs[i], stage_at(stage));
    });
  };

#pragma unroll 1
  for (int stage = 0; stage < staging.stages; ++stage) {
    fetch(stage, row + stage * row_step, stage, 0, Op::kInputs);
    close_copy_group();
  }
  Op op(args, step, slice, stager, inverse_width);
  auto* statistics = static_cast<float4*>(step.statistics);
  Statistic next_total = {};
  const auto look_ahead = [&](std::int64_t next) {
    if (static_cast<std::uint64_t>(next) >= static_cast<std::uint64_t>(args.rows)) return;
    op.look_ahead(next);
    if (step.phase == Phase::map && statistics != nullptr)
      next_total = from_slot<Statistic>(statistics[next]);
  };
  look_ahead(row);
  TeamFold fold(shared_memory() + staging.fold_offset, pass.geometry.cluster);

  int stage = 0;
#pragma unroll 1
  for (int turn = 0; turn < schedule.turns; ++turn, row = computed_once(row + row_step)) {
    await_copy_groups(staging.stages - 1);
    stager.sync();
    op.load(row, stage_at(stage));
    Statistic total = next_total;
    look_ahead(row + row_step);

    if (step.phase != Phase::map) total = op.fold();
    if (step.phase == Phase::fold) {
      total = fold_lanes(total, team_lanes());
      const unsigned warps = ceil_div(blockDim.x, kWarp);
      if (threadIdx.x % kWarp == 0 && row < args.rows) {
        statistics[(row * gridDim.x + piece) * warps + threadIdx.x / kWarp] = to_slot(total);
      }
    } else if (step.phase != Phase::map) {
      total = fold(total);
      if (Op::kReducesInGrid && step.phase == Phase::grid) {
        if (row < args.rows)
          total = grid_reduce(total, statistics + row * gridDim.x, piece, gridDim.x);
        total = fold(total);
      }
    }
    // Loads return in order. Here the copies hold up neither a grid reduction nor the look ahead.
    const auto refill = [&](int first, int end) {
      stager.sync();
      fetch(turn + staging.stages, row + schedule.fetch_ahead, stage, first, end);
    };
    if constexpr (Op::kEarlyInputs > 0) refill(0, Op::kEarlyInputs);
    if (step.phase != Phase::fold) op.map(row, total, stage_at(stage));
    if constexpr (Op::kEarlyInputs < Op::kInputs) refill(Op::kEarlyInputs, Op::kInputs);
    close_copy_group();
    stage = stage + 1 == staging.stages ? 0 : stage + 1;
  }
  op.finish(piece);
}

template <plan::Kernels kKernels(bool), class Math>
constexpr plan::Kernels kKernelsOf = kKernels(Math::Epilogue::kIsFused);

// Launches Op<Math, Stager> in the variant that the plan chose.
template <template <class, class> class Op, plan::Kernels kKernels(bool), class Args>
void launch_pipelined_rows(const Args& args, const PipelinedStep& step, const Context& context) {
  const plan::RowPass& pass = step.pass;
  const Geometry& geometry = pass.geometry;
  const Launch shape = {.grid = dim3(geometry.pieces, geometry.row_blocks),
                        .block = dim3(geometry.threads, geometry.teams),
                        .cluster = dim3(geometry.cluster),
                        .shared_bytes = pass.shared_bytes,
                        .overlaps = pass.overlaps,
                        .all_at_once = geometry.reduces_in_grid};
  const std::int64_t rows_in_turn = geometry.row_blocks * geometry.teams;
  const auto turns = static_cast<int>(ceil_div(args.rows, rows_in_turn));
  const std::int64_t row_step = pass.reversed ? -rows_in_turn : rows_in_turn;
  const Schedule schedule = {turns, pass.reversed ? (turns - 1) * rows_in_turn : 0, row_step,
                             pass.staging.stages * row_step};
  with_math<Gpu>(args, [&]<class Math>(Math) {
    const auto launch_with = [&](auto stager, auto threads) {
      using Kernel = Op<Math, typename decltype(stager)::type>;
      launch<pipelined_rows<Kernel, decltype(threads)::value>>(
          shape, context, args, step, schedule, inverse_width_for(args.epilogue, args.width));
    };
    if (pass.pack == 1) {
      return with_index<kKernelsOf<kKernels, Math>.ragged.size()>(pass.variant, [&](auto index) {
        constexpr plan::Variant kVariant =
            kKernelsOf<kKernels, Math>.ragged[decltype(index)::value];
        launch_with(std::type_identity<GeneralStager<RunSlice<kVariant.holds>>>{},
                    std::integral_constant<int, kVariant.max_threads>{});
      });
    }
    with_index<kKernelsOf<kKernels, Math>.pipelined.size()>(pass.variant, [&](auto index) {
      static constexpr plan::Variant kVariant =
          kKernelsOf<kKernels, Math>.pipelined[decltype(index)::value];
      static constexpr int kHolds = kVariant.holds;
      const std::integral_constant<int, kVariant.max_threads> threads;
      if constexpr (kKernelsOf<kKernels, Math>.has_aligned_staging) {
        if (!pass.staging.general) {
          return with_dtype(args.input.dtype, [&](auto tag) {
            launch_with(std::type_identity<AlignedStager<decltype(tag)::value, kHolds>>{}, threads);
          });
        }
      }
      if (pass.pack == 4) {
        launch_with(std::type_identity<GeneralStager<PackSlice<4, kHolds / 4>>>{}, threads);
      } else {
        launch_with(std::type_identity<GeneralStager<PackSlice<8, kHolds / 8>>>{}, threads);
      }
    });
  });
}

// A thread's columns of a parameter, plus `offset`; or `absent` for each if there is none.
template <class AnySlice>
__device__ __forceinline__ void load_parameter(const AnySlice& slice, const ConstVector& vector,
                                               float offset, float absent, float* values) {
  constexpr int N = AnySlice::kPack;
  unrolled<AnySlice::kElements>([&](int i) { values[i] = absent; });
  if (vector.data == nullptr) return;
  with_dtype(vector.dtype, [&](auto tag) {
    constexpr DType P = decltype(tag)::value;
    const char* own = static_cast<const char*>(vector.data) + slice.first * kSizeOf<P>;
    // All loads come before any use, so that they are in flight together.
    if constexpr (N > 1) {
      if (misalignment(vector.data) == 0) {
        Pack<P, N> packs[AnySlice::kPacks] = {};
        slice.for_each_pack(
            [&](int k) { packs[k] = Pack<P, N>::load(own + k * slice.step * kSizeOf<P>); });
        return unrolled<AnySlice::kPacks>([&](int k) { packs[k].unpack(values + k * N); });
      }
    }
    std::uint32_t bits[AnySlice::kElements] = {};
    slice.for_each([&](int i, int columns) { bits[i] = load_bits<P>(own, columns); });
    unrolled<AnySlice::kElements>([&](int i) { values[i] = Pack<P, 2>{{bits[i]}}[0]; });
  });
  unrolled<AnySlice::kElements>([&](int i) { values[i] += offset; });
}

}  // namespace foldnorm::cuda
