// How sides lie along the leading dimensions of rows. It asks only for sizes, which may be
// symbolic.
#pragma once

#include <bit>

#include "common/norm_checks.h"
#include "row_norm/conditioned/operators.h"

namespace foldnorm::binding {

using LeadingDims = std::uint64_t;  // a bit for each of the input's
inline constexpr std::int64_t kMostConditionedRank = 64;

// Those along which it does not broadcast.
inline LeadingDims varying_dims(const MaybeTensor& operand, const Tensor& input) {
  LeadingDims found = 0;
  for (std::int64_t dim = 0; present(operand) && dim + 1 < operand->dim(); ++dim) {
    if (!is_surely(operand->sym_size(dim), 1))
      found |= LeadingDims{1} << (dim + input.dim() - operand->dim());
  }
  return found;
}

// Which sides have values for each row, and the dimensions that count the others' sets.
struct SetsOfRows {
  SetsOfRows(const ConditionedOperands& operands, const ConditionedOptions& options) {
    const auto varying = [&](const MaybeTensor& each) {
      return varying_dims(each, operands.input);
    };
    all = varying(operands.input);
    modulates_each_row =
        all != 0 && (varying(operands.scale) == all || varying(operands.shift) == all);
    gates_each_row = options.conditioning != Conditioning::modulation ||
                     (all != 0 && varying(operands.gate) == all);
    dims = varying(operands.weight) | varying(operands.bias) |
           (modulates_each_row ? 0 : varying(operands.scale) | varying(operands.shift)) |
           (gates_each_row ? 0 : varying(operands.gate));
  }

  // Whether one index can count the sets: no other dimension lies between theirs.
  [[nodiscard]] bool has_one_index() const {
    if (dims == 0) return true;
    const LeadingDims span = (std::bit_floor(dims) << 1) - (dims & -dims);
    return (span & all) == dims;
  }

  LeadingDims all;
  LeadingDims dims;
  bool modulates_each_row;
  bool gates_each_row;
};

// `shape` is the last of its own, and it may lack the input's other dimensions or have 1 for them.
inline void check_broadcasts(const char* name, const MaybeTensor& side, const Tensor& input,
                             c10::SymIntArrayRef shape) {
  if (!present(side)) return;
  check_norm_operand(name, *side);
  check_same_device(name, *side, "input", input);
  const std::int64_t leading = side->dim() - std::ssize(shape);
  bool fits = leading >= 0 && side->dim() <= input.dim() &&
              same_shape(side->sym_sizes().slice(leading), shape);
  for (std::int64_t dim = 0; fits && dim < leading; ++dim) {
    const c10::SymInt size = side->sym_size(dim);
    fits = is_surely(size, 1) || same_size(size, input.sym_size(dim - side->dim()));
  }
  TORCH_CHECK(fits, "foldnorm: ", name, " has shape ", side->sym_sizes(), ", but must end in ",
              shape, " and broadcast against the input's shape, ", input.sym_sizes());
}

inline void check_tables(const Tensor& cos, const Tensor& sin, const Tensor& input) {
  check_norm_operand("cos", cos);
  TORCH_CHECK(cos.dim() > 0 && cos.sym_size(-1) % 2 == 0 && cos.sym_size(-1) > 0 &&
                  cos.sym_size(-1) <= input.sym_size(-1),
              "foldnorm: cos has shape ", cos.sym_sizes(),
              ", but its last size must be even, and from 2 to that of the input's shape, ",
              input.sym_sizes());
  const c10::SymIntArrayRef width = cos.sym_sizes().slice(cos.dim() - 1);
  check_broadcasts("cos", cos, input, width);
  check_broadcasts("sin", sin, input, width);
}

// Its leading dimensions from the outermost in memory, as a result gets them. Only a rotation keeps
// another order than the contiguous: its input is often a transposed view of heads.
inline at::DimVector result_order(const ConditionedOperands& operands,
                                  const ConditionedOptions& options) {
  const Tensor& input = operands.input;
  at::DimVector order(input.dim() - 1);
  std::iota(order.begin(), order.end(), 0);
  const auto repeats = [&](std::int64_t dim) { return is_surely(input.sym_stride(dim), 0); };
  if (options.conditioning != Conditioning::rotation || std::ranges::any_of(order, repeats) ||
      std::popcount(varying_dims(operands.weight, input)) > 1)
    return order;
  std::ranges::stable_sort(order, [&](std::int64_t a, std::int64_t b) {
    return TORCH_GUARD_OR_FALSE(input.sym_stride(a).sym_gt(input.sym_stride(b)));
  });
  return order;
}

}  // namespace foldnorm::binding
