#pragma once

#include "common/cpu/arithmetic.h"
#include "common/cpu/rows.h"
#include "row_norm/formulas.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

template <class Math, class AnyRow>
FOLDNORM_INLINE typename Math::Statistic fold_row(const AnyRow& x, Range columns) {
  if constexpr (Math::kCentered) {
    return moments_of_columns(x, columns);
  } else {
    return sum_columns<1>(columns, [&]<class V>(Sums<1, V>& sums, std::int64_t i) FOLDNORM_LAMBDA {
      const V value = x.template get<V>(i);
      sums.value[0] += value * value;
    });
  }
}

// kUsual promises a module's own parameters, no residual and plain strides. Testing for those
// takes up to a quarter of a short row's time.
template <class Math, class DTypes, bool kUsual>
struct RowNormForwardOp {
  RowNormForward args;
  float inverse_width = inverse_width_for(args.epilogue, args.width);

  [[nodiscard]] FOLDNORM_INLINE auto normalized(std::int64_t row) const {
    if constexpr (kUsual) return known_row_of<DTypes>(args.input, row);
    return row_of<DTypes>(args.sum.data != nullptr ? as_const(args.sum) : args.input, row);
  }

  [[nodiscard]] FOLDNORM_INLINE typename Math::Statistic fold(std::int64_t row,
                                                              Range columns) const {
    if (!kUsual && args.sum.data != nullptr) {
      const auto input = row_of<DTypes>(args.input, row);
      const auto residual = row_of<DTypes>(args.residual, row);
      const auto sum = row_of<DTypes>(args.sum, row);
      for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        sum.set(i, Math::Prologue::total(input.template get<V>(i), residual.template get<V>(i)));
      });
    }
    return fold_row<Math>(normalized(row), columns);
  }

  FOLDNORM_INLINE void map(std::int64_t row, Range columns,
                           const typename Math::Statistic& total) const {
    const RowScale scale = Math::scale(total, inverse_width, args.eps, args.epilogue);
    if (columns.begin == 0) Math::save(args, row, scale);
    const auto x = normalized(row);
    const auto weight = known_row_of<DTypes>(as_row(args.weight), 0);
    const auto bias = known_row_of<DTypes>(as_row(args.bias), 0);
    const auto output = known_row_of<DTypes>(args.output, row);
    const float offset = args.weight_offset;
    Math::Epilogue::with_formula(args.epilogue, [&](auto epilogue) FOLDNORM_LAMBDA {
      for_each_column(columns, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        // One expression for every case, so that the compiler fuses it alike.
        const auto finish = [&](const V& gain) FOLDNORM_LAMBDA {
          const bool has_bias = kUsual ? Math::kCentered : static_cast<bool>(bias);
          const V shift = has_bias ? bias.template get<V>(i) : V(kNoBias);
          output.set(i, epilogue.output(Math::normalize(x.template get<V>(i), scale), gain, shift));
        };
        if constexpr (kUsual) {
          finish(weight.template get<V>(i));
        } else {
          finish(weight ? V(weight.template get<V>(i) + offset) : V(kNoWeight));
        }
      });
    });
  }
};

inline void row_norm_forward(const RowNormForward& args, const plan::CpuPlan& plan,
                             ParallelFor parallel_for, std::byte* workspace) {
  with_math<Cpu>(args, [&]<class Math>(Math) {
    with_dtypes(
        [&]<class DTypes>(DTypes) {
          const auto run = [&](const auto& op) {
            fold_and_map(op, args.rows, args.width, plan, parallel_for, workspace);
          };
          if (has_usual_parameters(args) && args.sum.data == nullptr &&
              args.input.group_rows == 0) {
            constexpr bool kPays = !std::is_same_v<DTypes, OwnDType> && !Math::Epilogue::kIsFused;
            run(RowNormForwardOp<Math, DTypes, kPays>{args});
          } else {
            run(RowNormForwardOp<Math, DTypes, false>{args});
          }
        },
        args.input, args.residual, args.weight, args.bias, args.output, args.sum);
  });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
