// Tanimoto between columns, in strips whose sums stay in L1.
#pragma once

#include "common/cpu/runs.h"
#include "tanimoto/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// One piece of some columns of one batch. Narrow rows that follow each other in memory are taken
// `together`, as one wide row.
struct Strip {
  std::int64_t batch;
  std::int64_t piece;
  Range rows;
  Range columns;
  std::int64_t together;

  template <class AnyVolume>
  [[nodiscard]] FOLDNORM_INLINE Run run_in(const AnyVolume& volume, std::int64_t row) const {
    const std::int64_t count = rows.end - row < together ? rows.end - row : together;
    return {index_in(volume, batch, row, columns.begin), volume.strides[2], count * columns.size()};
  }
};

template <class AnyVolume>
FOLDNORM_INLINE bool has_adjacent_rows(const AnyVolume& volume, std::int64_t width) {
  return volume.data == nullptr || volume.strides[1] == width * volume.strides[2];
}

template <class Args, class Body>
void for_each_strip(const Args& args, const plan::CpuPlan& plan, bool adjacent_rows,
                    ParallelFor parallel_for, const Body& body) {
  const std::int64_t strips = ceil_div(args.width, plan::kCpuStrip);
  const std::int64_t piece_length = ceil_div(args.length, plan.pieces);
  // Each of the rows taken together has sums or slopes of its own, so short columns take few.
  const std::int64_t fitting = adjacent_rows ? plan::kCpuStrip / args.width : 0;
  const std::int64_t together = fitting < piece_length / 8 ? fitting : piece_length / 8;
  share_out(
      parallel_for, args.batches * plan.pieces * strips, piece_length * args.width / strips,
      [&](Range tasks) {
        for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
          const std::int64_t piece = task / strips % plan.pieces;
          body(Strip{task / strips / plan.pieces, piece, run_of(piece, piece_length, args.length),
                     run_of(task % strips, plan::kCpuStrip, args.width),
                     together > 1 ? together : 1});
        }
      });
}

// Calls take(column, sums) for each column of the strip.
template <class Take>
void sum_strip(const ColumnTanimotoForward& args, const Strip& strip, const Take& take) {
  constexpr std::int64_t kMostAdditions = 64;  // to a float32 sum
  const std::int64_t width = strip.columns.size();
  const std::int64_t wide = width * strip.together;
  WideSums<3> totals[plan::kCpuStrip];
  float x[plan::kCpuStrip];
  float y[plan::kCpuStrip];
  float sums[3][plan::kCpuStrip];
  std::memset(totals, 0, width * sizeof(WideSums<3>));
  for (std::int64_t row = strip.rows.begin; row < strip.rows.end;) {
    for (auto& each : sums) std::memset(each, 0, wide * sizeof(float));
    for (int n = 0; n < kMostAdditions && row < strip.rows.end; ++n, row += strip.together) {
      const Run run = strip.run_in(args.x, row);
      read_run(args.x.data, args.x.dtype, run, x);
      read_run(args.y.data, args.y.dtype, strip.run_in(args.y, row), y);
      for_each_column({0, run.count}, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        Sums<3, V> own;
        for (int k = 0; k < 3; ++k) own.value[k] = floats_at<V>(sums[k], i);
        Tanimoto::add(own, floats_at<V>(x, i), floats_at<V>(y, i));
        for (int k = 0; k < 3; ++k) store(sums[k], DType::float32, i, own.value[k]);
      });
    }
    for (std::int64_t first = 0; first < wide; first += width) {
      for (std::int64_t i = 0, at = first; i < width; ++i, ++at)
        totals[i].add({{sums[0][at], sums[1][at], sums[2][at]}});
    }
  }
  for (std::int64_t i = 0; i < width; ++i) take(strip.columns.begin + i, totals[i].rounded());
}

inline void column_tanimoto_forward(const ColumnTanimotoForward& args, const plan::CpuPlan& plan,
                                    ParallelFor parallel_for, std::byte* workspace) {
  auto* partials = reinterpret_cast<Sums<3>*>(workspace);
  const Tanimoto::Results results = Tanimoto::results(args);
  const bool adjacent =
      has_adjacent_rows(args.x, args.width) && has_adjacent_rows(args.y, args.width);
  for_each_strip(args, plan, adjacent, parallel_for, [&](const Strip& strip) {
    sum_strip(args, strip, [&](std::int64_t column, const Sums<3>& sums) {
      const std::int64_t index = strip.batch * args.width + column;
      if (plan.pieces == 1) return results(index, sums);
      partials[index * plan.pieces + strip.piece] = sums;
    });
  });
  if (plan.pieces == 1) return;
  for (std::int64_t index = 0; index < args.batches * args.width; ++index)
    results(index, total_of(partials + index * plan.pieces, plan.pieces));
}

inline void differentiate_strip(const ColumnTanimotoBackward& args, const Strip& strip) {
  const std::int64_t width = strip.columns.size();
  float slopes[3][plan::kCpuStrip];
  for (std::int64_t i = 0; i < width; ++i) {
    const auto own = Tanimoto::slopes(args, strip.batch * args.width + strip.columns.begin + i);
    for (std::int64_t at = i; at < width * strip.together; at += width) {
      slopes[0][at] = own.of_x;
      slopes[1][at] = own.of_y;
      slopes[2][at] = own.of_other;
    }
  }
  float x[plan::kCpuStrip];
  float y[plan::kCpuStrip];
  for (std::int64_t row = strip.rows.begin; row < strip.rows.end; row += strip.together) {
    const Run run = strip.run_in(args.x, row);
    read_run(args.x.data, args.x.dtype, run, x);
    read_run(args.y.data, args.y.dtype, strip.run_in(args.y, row), y);
    for_each_column({0, run.count}, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
      const Tanimoto::Slopes<V> own = {floats_at<V>(slopes[0], i), floats_at<V>(slopes[1], i),
                                       floats_at<V>(slopes[2], i)};
      const V x_value = floats_at<V>(x, i);
      const V y_value = floats_at<V>(y, i);
      store(x, DType::float32, i, own.by_x(x_value, y_value));
      store(y, DType::float32, i, own.by_y(x_value, y_value));
    });
    const auto write = [&](const Volume& to, const float* from) {
      if (to.data != nullptr) write_run(to.data, to.dtype, strip.run_in(to, row), from);
    };
    write(args.grad_x, x);
    write(args.grad_y, y);
  }
}

inline void column_tanimoto_backward(const ColumnTanimotoBackward& args, const plan::CpuPlan& plan,
                                     ParallelFor parallel_for, std::byte* /*workspace*/) {
  const bool adjacent =
      has_adjacent_rows(args.x, args.width) && has_adjacent_rows(args.y, args.width) &&
      has_adjacent_rows(args.grad_x, args.width) && has_adjacent_rows(args.grad_y, args.width);
  for_each_strip(args, plan, adjacent, parallel_for,
                 [&](const Strip& strip) { differentiate_strip(args, strip); });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
