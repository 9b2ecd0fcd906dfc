#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/rows.h"
#include "row_norm/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

// One slab's sums of the parameter gradients. Either may be absent.
struct SlabSums {
  float* for_weight = nullptr;
  float* for_bias = nullptr;

  template <class V>
  FOLDNORM_INLINE void add(std::int64_t i, const V& z, const V& grad) const {
    constexpr DType kFloat = DType::float32;
    if (for_weight != nullptr)
      store(for_weight, kFloat, i,
            Affine::add_weight_gradient(grad, z, load<V>(for_weight, kFloat, i)));
    if (for_bias != nullptr) store(for_bias, kFloat, i, load<V>(for_bias, kFloat, i) + grad);
  }

  void clear(Range columns) const {
    for (float* sums : {for_weight, for_bias}) {
      if (sums != nullptr) std::memset(sums + columns.begin, 0, columns.size() * sizeof(float));
    }
  }
};

// The gradient of the affine step's result, for the columns from `first`.
struct AffineGradients {
  const float* values;
  std::int64_t first;

  template <class V>
  [[nodiscard]] FOLDNORM_INLINE V get(std::int64_t i) const {
    return floats_at<V>(values, i - first);
  }
};

template <class Math, class DTypes>
struct RowNormBackwardOp {
  using Statistic = typename Math::template GradientSums<>;
  static constexpr bool kKeepsFloats = Math::Epilogue::kIsFused;

  RowNormBackward args;
  SlabSums slab = {};  // map() adds to them

  // What the elements of a row are made from.
  struct Terms {
    Row<DTypes, const char> input;
    Row<DTypes, const char> weight;
    float offset;
    RowScale scale;

    template <class V>
    [[nodiscard]] FOLDNORM_INLINE V z(std::int64_t i) const {
      return Math::normalize(input.template get<V>(i), scale);
    }

    template <class V>
    [[nodiscard]] FOLDNORM_INLINE V gain(std::int64_t i) const {
      return weight ? V(weight.template get<V>(i) + offset) : V(kNoWeight);
    }
  };

  [[nodiscard]] FOLDNORM_INLINE Terms terms_of(std::int64_t row) const {
    return {row_of<DTypes>(args.input, row), row_of<DTypes>(as_row(args.weight), 0),
            args.weight_offset, Math::saved(args, row)};
  }

  // For at most a tile. A loop of its own, so that a fold and a map can share the results.
  [[gnu::noinline]] void through_epilogue(std::int64_t row, Range columns, float* results) const {
    const Terms terms = terms_of(row);
    const auto grad_output = row_of<DTypes>(args.grad_output, row);
    const auto bias = row_of<DTypes>(as_row(args.bias), 0);
    Math::Epilogue::with_formula(args.epilogue, [&](auto epilogue) FOLDNORM_LAMBDA {
      for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        const V grad = epilogue.affine_gradient(grad_output.template get<V>(i),
                                                terms.template z<V>(i), terms.template gain<V>(i),
                                                bias ? bias.template get<V>(i) : V(kNoBias));
        store(results, DType::float32, i - columns.begin, grad);
      });
    });
  }

  // Calls body(some columns, their affine gradients) until it has had all. `kept` has them already,
  // unless it is null.
  template <class Body>
  FOLDNORM_INLINE void with_affine_gradients(std::int64_t row, Range columns, const float* kept,
                                             Body body) const {
    if constexpr (kKeepsFloats) {
      float own[plan::kCpuTile];
      for (std::int64_t first = columns.begin; first < columns.end; first += plan::kCpuTile) {
        const Range tile = {first, first + run_of(0, plan::kCpuTile, columns.end - first).size()};
        if (kept == nullptr) through_epilogue(row, tile, own);
        body(tile, AffineGradients{kept != nullptr ? kept : own, first});
      }
    } else {
      body(columns, row_of<DTypes>(args.grad_output, row));
    }
  }

  [[nodiscard]] FOLDNORM_INLINE Statistic fold(std::int64_t row, Range columns,
                                               float* kept = nullptr) const {
    constexpr int N = Math::kGradientSums;
    const Terms terms = terms_of(row);
    if (kept != nullptr) through_epilogue(row, columns, kept);
    Statistic total = {};
    with_affine_gradients(row, columns, kept, [&](Range tile, const auto grads) FOLDNORM_LAMBDA {
      total = sum_columns<N>(tile, [&]<class V>(Sums<N, V>& sums, std::int64_t i) FOLDNORM_LAMBDA {
        Math::add_gradient(sums, terms.template z<V>(i),
                           Affine::z_gradient(grads.template get<V>(i), terms.template gain<V>(i)));
      });
    });
    return total;
  }

  FOLDNORM_INLINE void map(std::int64_t row, Range columns, const Statistic total,
                           const float* kept = nullptr) const {
    const Terms terms = terms_of(row);
    const auto grad_sum = row_of<DTypes>(args.grad_sum, row);
    const auto grad_input = row_of<DTypes>(args.grad_input, row);
    const auto grad_residual = row_of<DTypes>(args.grad_residual, row);
    const SlabSums sums = slab;
    const float inverse_width =
        Math::pull(inverse_width_for(args.epilogue, args.width), terms.scale.rstd, args.epilogue);
    // A lone element's gradient cancels exactly, but not once a product is fused into the
    // difference.
    const float rstd = Math::kCentered && args.width == 1 ? 0.0F : terms.scale.rstd;
    with_affine_gradients(row, columns, kept, [&](Range tile, const auto grads) FOLDNORM_LAMBDA {
      for_each_column(tile, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        const V z = terms.template z<V>(i);
        const V incoming = grads.template get<V>(i);
        const V g = Affine::z_gradient(incoming, terms.template gain<V>(i));
        V grad = Math::input_gradient(z, g, total, inverse_width, rstd);
        sums.add(i, z, incoming);
        if (grad_sum) grad = Math::Prologue::total_gradient(grad, grad_sum.template get<V>(i));
        if (grad_input) grad_input.set(i, grad);
        if (grad_residual) grad_residual.set(i, grad);
      });
    });
  }

  FOLDNORM_INLINE void add_to_sums(std::int64_t row, Range columns) const {
    const Terms terms = terms_of(row);
    const SlabSums sums = slab;
    with_affine_gradients(row, columns, nullptr, [&](Range tile, const auto grads) FOLDNORM_LAMBDA {
      for_each_column(tile, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        sums.add(i, terms.template z<V>(i), grads.template get<V>(i));
      });
    });
  }
};

// `sums` is [slab][column].
inline void sum_slabs(const float* sums, std::int64_t slabs, std::int64_t width,
                      const Vector& gradient, ParallelFor parallel_for) {
  constexpr std::int64_t kInOneSum = 32;  // more would cost accuracy
  if (gradient.data == nullptr) return;
  share_out(parallel_for, ceil_div(width, kLanes), slabs * kLanes, [&](Range vectors) {
    const Range columns = {vectors.begin * kLanes, run_of(vectors.end - 1, kLanes, width).end};
    for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
      const auto sum_of = [&](Range some) FOLDNORM_LAMBDA {
        Sums<1, V> part = {};
        for (std::int64_t slab = some.begin; slab < some.end; ++slab) {
          part.value[0] += load<V>(sums + slab * width, DType::float32, i);
        }
        return part;
      };
      const auto total =
          slabs <= kInOneSum ? sum_of({0, slabs}) : fold_pairwise({0, slabs}, kInOneSum, sum_of);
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
  const auto op_for = [&](std::int64_t slab) {
    return Op{args,
              {args.grad_weight.data != nullptr ? weight_sums + slab * width : nullptr,
               args.grad_bias.data != nullptr ? bias_sums + slab * width : nullptr}};
  };
  const std::int64_t tile =
      plan.gradients_with_rows || width < plan::kCpuTile ? width : plan::kCpuTile;
  const std::int64_t tiles = ceil_div(width, tile);
  share_out(parallel_for, plan.slabs * tiles, plan.slab_rows * tile, [&](Range tasks) {
    for (std::int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Op op = op_for(task / tiles);
      const Range rows = run_of(task / tiles, plan.slab_rows, args.rows);
      const Range columns = run_of(task % tiles, tile, width);
      op.slab.clear(columns);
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
  with_math<Cpu>(args, [&]<class Math>(Math) {
    with_dtypes(
        [&]<class DTypes>(DTypes) {
          run_backward<RowNormBackwardOp<Math, DTypes>>(args, plan, parallel_for, workspace);
        },
        args.input, args.grad_output, args.grad_sum, args.weight, args.bias, args.grad_input,
        args.grad_residual);
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
