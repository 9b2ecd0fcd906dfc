#pragma once

#include "common/cpu/rows.h"
#include "tanimoto/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

template <class DTypes>
struct TanimotoForwardOp {
  TanimotoForward args;

  [[nodiscard]] FOLDNORM_INLINE Sums<3> fold(std::int64_t row, Range columns) const {
    const auto x = row_of<DTypes>(args.x, row);
    const auto y = row_of<DTypes>(args.y, row);
    return sum_columns<3>(columns, [&]<class V>(Sums<3, V>& sums, std::int64_t i) FOLDNORM_LAMBDA {
      Tanimoto::add(sums, x.template get<V>(i), y.template get<V>(i));
    });
  }

  FOLDNORM_INLINE void map(std::int64_t row, Range columns, const Sums<3>& total) const {
    if (columns.begin == 0) Tanimoto::results(args)(row, total);
  }
};

inline void tanimoto_forward(const TanimotoForward& args, const plan::CpuPlan& plan,
                             ParallelFor parallel_for, std::byte* workspace) {
  with_dtype(args.x.dtype, [&](auto tag) {
    const TanimotoForwardOp<SameDType<decltype(tag)::value>> op = {args};
    fold_and_map(op, args.rows, args.width, plan, parallel_for, workspace);
  });
}

template <class DTypes>
void tanimoto_gradients(const TanimotoBackward& args, std::int64_t row, Range columns) {
  const Tanimoto::Slopes<> of_row = Tanimoto::slopes(args, row);
  const auto x = row_of<DTypes>(args.x, row);
  const auto y = row_of<DTypes>(args.y, row);
  const auto grad_x = row_of<DTypes>(args.grad_x, row);
  const auto grad_y = row_of<DTypes>(args.grad_y, row);
  for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
    const V x_value = x.template get<V>(i);
    const V y_value = y.template get<V>(i);
    const Tanimoto::Slopes<V> slopes = {of_row.of_x, of_row.of_y, of_row.of_other};
    if (grad_x) grad_x.set(i, slopes.by_x(x_value, y_value));
    if (grad_y) grad_y.set(i, slopes.by_y(x_value, y_value));
  });
}

inline void tanimoto_backward(const TanimotoBackward& args, const plan::CpuPlan& plan,
                              ParallelFor parallel_for, std::byte* /*workspace*/) {
  with_dtype(args.x.dtype, [&](auto tag) {
    using DTypes = SameDType<decltype(tag)::value>;
    if (plan.pieces > 1) {
      return for_each_piece(args.rows, args.width, plan, parallel_for,
                            [&](std::int64_t row, Range columns, std::int64_t /*index*/) {
                              tanimoto_gradients<DTypes>(args, row, columns);
                            });
    }
    share_out(parallel_for, args.rows, args.width, [&](Range rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row)
        tanimoto_gradients<DTypes>(args, row, {0, args.width});
    });
  });
}

inline void pairwise_tanimoto(const PairwiseTanimoto& args, const plan::CpuPlan& /*plan*/,
                              ParallelFor parallel_for, std::byte* /*workspace*/) {
  share_out(parallel_for, args.batches * args.rows, args.columns, [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      float* products = args.products + row * args.columns;
      const float x_squares = args.x_squares[row];
      const float* y_squares = args.y_squares + row / args.rows * args.columns;
      for_each_column({0, args.columns},
                      [&, eps = args.eps]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
                        const Sums<3, V> sums = {
                            {floats_at<V>(products, i), x_squares, floats_at<V>(y_squares, i)}};
                        store(products, DType::float32, i, Tanimoto::similarity(sums, eps));
                      });
    }
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
