#pragma once

#include "cpu/rows.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

template <class Math, class DTypes>
struct RowNormBackwardOp {
  using Statistic = typename Math::template GradientSums<>;

  const RowNormBackward& args;
  // One slab's sums of the parameter gradients. If either is there, map() adds to it.
  float* weight_sums = nullptr;
  float* bias_sums = nullptr;

  // The normalized input and the scaled gradient of a row.
  struct Terms {
    Row<DTypes, const char> input;
    Row<DTypes, const char> grad_output;
    Row<DTypes, const char> weight;
    float offset;
    RowScale scale;

    template <class V>
    [[nodiscard]] FOLDNORM_INLINE V z(std::int64_t i) const {
      return Math::normalize(input.template get<V>(i), scale);
    }

    template <class V>
    [[nodiscard]] FOLDNORM_INLINE V g(std::int64_t i) const {
      const V grad = grad_output.template get<V>(i);
      return weight ? grad * (weight.template get<V>(i) + offset) : grad;
    }
  };

  [[nodiscard]] FOLDNORM_INLINE Terms terms_of(std::int64_t row) const {
    return {row_of<DTypes>(args.input, row), row_of<DTypes>(args.grad_output, row),
            row_of<DTypes>(as_row(args.weight), 0), args.weight_offset, Math::saved(args, row)};
  }

  [[nodiscard]] FOLDNORM_INLINE Statistic fold(std::int64_t row, Range columns) const {
    constexpr int N = Math::kGradientSums;
    const Terms terms = terms_of(row);
    return sum_columns<N>(columns, [&]<class V>(Sums<N, V>& sums, std::int64_t i) FOLDNORM_LAMBDA {
      Math::add_gradient(sums, terms.template z<V>(i), terms.template g<V>(i));
    });
  }

  FOLDNORM_INLINE void map(std::int64_t row, Range columns, const Statistic total) const {
    const Terms terms = terms_of(row);
    const auto grad_sum = row_of<DTypes>(args.grad_sum, row);
    const auto grad_input = row_of<DTypes>(args.grad_input, row);
    const auto grad_residual = row_of<DTypes>(args.grad_residual, row);
    const float inverse_width = inverse_of(args.width);
    // A lone element's gradient cancels exactly, but not once a product is fused into the
    // difference.
    const float rstd = Math::kCentered && args.width == 1 ? 0.0F : terms.scale.rstd;
    for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
      V grad = Math::input_gradient(terms.template z<V>(i), terms.template g<V>(i), total,
                                    inverse_width, rstd);
      if (grad_sum) grad += grad_sum.template get<V>(i);
      if (grad_input) grad_input.set(i, grad);
      if (grad_residual) grad_residual.set(i, grad);
    });
    if (weight_sums != nullptr || bias_sums != nullptr) add_to_sums(row, columns);
  }

  FOLDNORM_INLINE void add_to_sums(std::int64_t row, Range columns) const {
    const Terms terms = terms_of(row);
    const Row<SameDType<DType::float32>, float> for_weight = {weight_sums, DType::float32};
    const Row<SameDType<DType::float32>, float> for_bias = {bias_sums, DType::float32};
    for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
      const V grad = terms.grad_output.template get<V>(i);
      if (for_weight)
        for_weight.set(i, for_weight.template get<V>(i) + grad * terms.template z<V>(i));
      if (for_bias) for_bias.set(i, for_bias.template get<V>(i) + grad);
    });
  }

  void clear_sums(Range columns) const {
    for (float* sums : {weight_sums, bias_sums}) {
      if (sums != nullptr) std::memset(sums + columns.begin, 0, columns.size() * sizeof(float));
    }
  }
};

// `sums` is [slab][column].
inline void sum_slabs(const float* sums, std::int64_t slabs, std::int64_t width,
                      const Vector& gradient, ParallelFor parallel_for) {
  if (gradient.data == nullptr) return;
  share_out(parallel_for, ceil_div(width, kLanes), slabs * kLanes, [&](Range vectors) {
    const Range columns = {vectors.begin * kLanes, run_of(vectors.end - 1, kLanes, width).end};
    for_each_column(columns, [&]<class V>(V, std::int64_t i) {
      const auto total = fold_pairwise({0, slabs}, 32, [&](Range some) {
        Sums<1, V> part = {};
        for (std::int64_t slab = some.begin; slab < some.end; ++slab) {
          part.value[0] += load<V>(sums + slab * width, DType::float32, i);
        }
        return part;
      });
      store(gradient.data, gradient.dtype, i, total.value[0]);
    });
  });
}

template <class Op>
void run_backward(const RowNormBackward& args, const plan::CpuPlan& plan, ParallelFor parallel_for,
                  std::byte* workspace) {
  const std::int64_t width = args.width;
  if (wants_input_gradient(args) && !plan.gradients_with_rows) {
    fold_and_map(Op{args}, args.rows, width, plan, parallel_for, workspace);
  }
  if (parameter_gradients(args) == 0) return;

  auto* weight_sums = reinterpret_cast<float*>(workspace + plan.partials_bytes);
  float* bias_sums = weight_sums + (args.grad_weight.data != nullptr ? plan.slabs * width : 0);
  const std::int64_t tile =
      plan.gradients_with_rows || width < plan::kCpuTile ? width : plan::kCpuTile;
  const std::int64_t tiles = ceil_div(width, tile);
  share_out(parallel_for, plan.slabs * tiles, plan.slab_rows * tile, [&](Range tasks) {
    for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
      const std::int64_t slab = task / tiles;
      const Range rows = run_of(slab, plan.slab_rows, args.rows);
      const Range columns = run_of(task % tiles, tile, width);
      const Op op = {args, args.grad_weight.data != nullptr ? weight_sums + slab * width : nullptr,
                     args.grad_bias.data != nullptr ? bias_sums + slab * width : nullptr};
      op.clear_sums(columns);
      if (plan.gradients_with_rows) {
        fold_and_map_rows(op, rows, width);
      } else {
        for (std::int64_t row = rows.begin; row < rows.end; ++row) op.add_to_sums(row, columns);
      }
    }
  });
  sum_slabs(weight_sums, plan.slabs, width, args.grad_weight, parallel_for);
  sum_slabs(bias_sums, plan.slabs, width, args.grad_bias, parallel_for);
}

inline void row_norm_backward(const RowNormBackward& args, const plan::CpuPlan& plan,
                              ParallelFor parallel_for, std::byte* workspace) {
  with_norm(args.norm, [&]<class Math>(Math) {
    with_dtypes(
        [&]<class DTypes>(DTypes) {
          run_backward<RowNormBackwardOp<Math, DTypes>>(args, plan, parallel_for, workspace);
        },
        args.input, args.grad_output, args.grad_sum, args.weight, args.grad_input,
        args.grad_residual);
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
