// From a Tanimoto problem down columns, or between all pairs, to its launches.
#pragma once

#include "common/plan/geometry.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::plan {

struct TanimotoForced;

inline constexpr int kColumnRun = 4;  // adjacent columns that one thread takes, if aligned
inline constexpr int kMaxColumnThreads = 256;

// The runs of all batches are counted through. A block takes `lanes` of them, and one piece of
// their length, which `depth` threads share.
struct ColumnGrid {
  std::int64_t runs;
  std::int64_t runs_in_batch;
  std::int64_t piece_length;
  int pieces;
  // Rows that are not whole runs but follow each other in memory are taken 2 or 4 together, as one
  // row that is. Each column then comes that many times, and its sums are merged like pieces.
  int together;
  int width;  // of one such row

  [[nodiscard]] constexpr int partials() const { return pieces * together; }  // for each column
};

struct ColumnPlan {
  ColumnGrid grid = {};
  int run = 1;  // 1 or kColumnRun
  int lanes = 1;
  int depth = 1;
  bool overlaps_launches = false;
  std::size_t partials_bytes = 0;  // a statistic for each piece of a column that is cut

  [[nodiscard]] std::int64_t blocks() const { return ceil_div(grid.runs, lanes) * grid.pieces; }
  [[nodiscard]] std::size_t workspace_bytes() const { return partials_bytes; }
};

// The problem as a kernel sees it.
template <class Args>
Args with_rows_together(Args args, int together) {
  args.length /= together;
  args.width *= together;
  args.x.strides[1] *= together;
  args.y.strides[1] *= together;
  if constexpr (requires { args.grad_x; }) {
    args.grad_x.strides[1] *= together;
    args.grad_y.strides[1] *= together;
  }
  return args;
}

// A query's gradient sums each column over the rows.
constexpr ColumnTanimotoBackward down_columns(const TanimotoBackward& rows) {
  return {.length = rows.rows,
          .width = rows.width,
          .x = {rows.x.data, rows.x.dtype, {0, 0, 1}},
          .y = {rows.y.data, rows.y.dtype, {0, rows.y.stride, 1}},
          .grad_y = {rows.grad_y.data, rows.grad_y.dtype, {0, rows.grad_y.stride, 1}}};
}

ColumnPlan make_plan(const QueryTanimotoBackward& args, const Card& card,
                     const TanimotoForced& forced);
ColumnPlan make_plan(const ColumnTanimotoForward& args, const Card& card,
                     const TanimotoForced& forced);
ColumnPlan make_plan(const ColumnTanimotoBackward& args, const Card& card,
                     const TanimotoForced& forced);
std::string describe(const ColumnPlan& plan);

// A thread for each pack of the products, as in a plain copy.
struct PairwisePlan {
  std::int64_t blocks = 0;

  [[nodiscard]] static std::size_t workspace_bytes() { return 0; }
};

PairwisePlan make_plan(const PairwiseTanimoto& args, const Card& card,
                       const TanimotoForced& forced);
std::string describe(const PairwisePlan& plan);

}  // namespace foldnorm::plan
