// The CPU's skeletons: loops over columns, and over rows with the caller's threads.
#pragma once

#include "common/cpu/instruction_set.h"
#include "common/cpu/simd.h"
#include "common/statistics.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] FOLDNORM_INLINE std::int64_t size() const { return end - begin; }
};

// The index-th run of `length` below `total`.
FOLDNORM_INLINE Range run_of(std::int64_t index, std::int64_t length, std::int64_t total) {
  const std::int64_t end = (index + 1) * length;
  return {index * length, end < total ? end : total};
}

// Calls body(V{}, column) with vectors, then with single floats for what is left.
template <class Body>
FOLDNORM_INLINE void for_each_column(Range columns, Body body) {
  std::int64_t i = columns.begin;
#pragma GCC unroll 2
  for (; i + kLanes <= columns.end; i += kLanes) body(Floats{}, i);
  for (; i < columns.end; ++i) body(0.0F, i);
}

// N sums of what add(sums, column) adds, for vectors and single floats alike.
template <int N, class Add>
FOLDNORM_INLINE Sums<N> sum_columns(Range columns, Add add) {
  Sums<N, Floats> a = {};
  std::int64_t i = columns.begin;
  if (columns.size() >= 4 * kLanes) {
    // Four chains, since an addition takes about four cycles.
    Sums<N, Floats> b = {};
    Sums<N, Floats> c = {};
    Sums<N, Floats> d = {};
    for (; i + 4 * kLanes <= columns.end; i += 4 * kLanes) {
      add(a, i);
      add(b, i + kLanes);
      add(c, i + 2 * kLanes);
      add(d, i + 3 * kLanes);
    }
    a = merge(merge(a, b), merge(c, d));
  }
  for (; i + kLanes <= columns.end; i += kLanes) add(a, i);
  Sums<N> total = {};
  for (; i < columns.end; ++i) add(total, i);
  for (int n = 0; n < N; ++n) total.value[n] += stdx::reduce(a.value[n]);
  return total;
}

// Of a row's columns, which stay in L1.
template <class AnyRow>
FOLDNORM_INLINE Moments moments_of_columns(const AnyRow& x, Range columns) {
  const auto count = static_cast<float>(columns.size());
  const float share = 1 / count;
  // A guess at the mean from the first vector. Counting from an element keeps a constant row exact.
  auto guess = x.template get<float>(columns.begin);
  if (columns.size() >= kLanes)
    guess += stdx::reduce(x.template get<Floats>(columns.begin) - guess) * (1.0F / kLanes);
  for (bool is_corrected = false;; is_corrected = true) {
    const auto about =
        sum_columns<2>(columns, [&]<class V>(Sums<2, V>& sums, std::int64_t i) FOLDNORM_LAMBDA {
          const V deviation = x.template get<V>(i) - guess;
          sums.value[0] += deviation;
          sums.value[1] += deviation * deviation;
        });
    const float correction = about.value[0] * share;
    const float cancelled = about.value[0] * correction;
    guess += correction;
    // A poor guess, under which more than one bit would cancel, is corrected by a second pass.
    if (is_corrected || 2 * cancelled < about.value[1])
      return {count, guess, about.value[1] - cancelled};
  }
}

// Merges leaf(part) over parts of at most `leaf_size`, pairwise, so that rounding errors stay
// small.
template <class Leaf>
[[gnu::noinline]] std::invoke_result_t<Leaf, Range> fold_pairwise(Range range,
                                                                  std::int64_t leaf_size,
                                                                  const Leaf& leaf) {
  if (range.size() <= leaf_size) return leaf(range);
  const std::int64_t middle = range.begin + round_up(range.size() / 2, leaf_size);
  const auto first = fold_pairwise({range.begin, middle}, leaf_size, leaf);
  return merge(first, fold_pairwise({middle, range.end}, leaf_size, leaf));
}

// Calls body(range) over [0, count), on the caller's threads if items of `cost` elements add up.
template <class Body>
void share_out(ParallelFor parallel_for, std::int64_t count, std::int64_t cost, const Body& body) {
  const std::int64_t in_task = ceil_div(plan::kCpuGrain, cost > 0 ? cost : 1);
  if (parallel_for == nullptr || count <= in_task) return body(Range{0, count});
  parallel_for(ceil_div(count, in_task), [&](std::int64_t begin, std::int64_t end) {
    body(Range{begin * in_task, run_of(end - 1, in_task, count).end});
  });
}

// Calls body(row, piece's columns, index of the piece among all) for a plan with pieces.
template <class Body>
void for_each_piece(std::int64_t rows, std::int64_t width, const plan::CpuPlan& plan,
                    ParallelFor parallel_for, const Body& body) {
  // Column by column, so that a thread uses the same parameters for row after row.
  share_out(parallel_for, rows * plan.pieces, plan::kCpuGrain, [&](Range tasks) {
    for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
      const std::int64_t row = task % rows;
      body(row, run_of(task / rows, plan::kCpuGrain, width), row * plan.pieces + task / rows);
    }
  });
}

// An Op has fold(row, columns), for at most a tile, and map(row, columns, the row's statistic).
// With kKeepsFloats, both also take room for a float of each column, if the row fits in a tile.
//
// Wider rows and pieces go through these two. They can afford a call, and each copy of an Op's
// loops lengthens the build. No store can reach a local Op, so its fields stay in registers.
template <class Op>
[[gnu::noinline]] auto fold_columns(const Op& shared, std::int64_t row, Range columns) {
  return fold_pairwise(columns, plan::kCpuTile, [&shared, row](Range tile) {
    const Op op = shared;
    return op.fold(row, tile);
  });
}

template <class Op, class Statistic>
[[gnu::noinline]] void map_columns(const Op& shared, std::int64_t row, Range columns,
                                   const Statistic& total) {
  const Op op = shared;
  op.map(row, columns, total);
}

// `kept` is nothing, or room for a tile of floats.
template <class Op, class... Kept>
FOLDNORM_INLINE void fold_and_map_short_rows(const Op& shared, Range rows, std::int64_t width,
                                             Kept*... kept) {
  const Op op = shared;
  // A fold is one long chain of dependent steps. Short rows go a few at a time to overlap theirs.
  constexpr std::int64_t kTogether = 8;
  const std::int64_t together = width * kTogether <= plan::kCpuTile ? kTogether : 1;
  decltype(op.fold(0, {})) totals[kTogether];
  for (std::int64_t first = rows.begin; first < rows.end; first += together) {
    const std::int64_t count = rows.end - first < together ? rows.end - first : together;
    for (std::int64_t i = 0; i < count; ++i)
      totals[i] = op.fold(first + i, {0, width}, kept + i * width...);
    for (std::int64_t i = 0; i < count; ++i)
      op.map(first + i, {0, width}, totals[i], kept + i * width...);
  }
}

template <class Op>
[[gnu::noinline]] void fold_and_map_rows(const Op& op, Range rows, std::int64_t width) {
  if (width > plan::kCpuTile) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row)
      map_columns(op, row, {0, width}, fold_columns(op, row, {0, width}));
  } else if constexpr (requires { requires Op::kKeepsFloats; }) {
    float kept[plan::kCpuTile];
    fold_and_map_short_rows(op, rows, width, kept);
  } else {
    fold_and_map_short_rows(op, rows, width);
  }
}

template <class Op>
void fold_and_map(const Op& op, std::int64_t rows, std::int64_t width, const plan::CpuPlan& plan,
                  ParallelFor parallel_for, std::byte* workspace) {
  if (plan.pieces == 1) {
    return share_out(parallel_for, rows, width,
                     [&](Range some) { fold_and_map_rows(op, some, width); });
  }
  auto* partials = reinterpret_cast<decltype(op.fold(0, {}))*>(workspace);
  for_each_piece(rows, width, plan, parallel_for,
                 [&](std::int64_t row, Range columns, std::int64_t index) {
                   partials[index] = fold_columns(op, row, columns);
                 });
  for (std::int64_t first = 0; first < rows * plan.pieces; first += plan.pieces) {
    partials[first] = fold_pairwise({first, first + plan.pieces}, 1,
                                    [&](Range one) { return partials[one.begin]; });
  }
  for_each_piece(rows, width, plan, parallel_for,
                 [&](std::int64_t row, Range columns, std::int64_t /*index*/) {
                   map_columns(op, row, columns, partials[row * plan.pieces]);
                 });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
