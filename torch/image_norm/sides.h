// An image norm's sides: input_bias, scale and shift. Each is (C) or (N, C), with or without
// trailing ones.
#pragma once

#include "common/norm_checks.h"

namespace foldnorm::binding {

inline bool has_ones_from(const Tensor& side, std::int64_t dim) {
  return std::ranges::all_of(side.sym_sizes().slice(dim),
                             [](const c10::SymInt& size) { return is_surely(size, 1); });
}

// Its dimension of channels, which is 0 or 1.
inline std::int64_t check_side(const char* name, const Tensor& side, const Tensor& input) {
  check_norm_operand(name, side);
  check_same_device(name, side, "input", input);
  const c10::SymInt channels = input.sym_size(1);
  if (side.dim() >= 2 && has_ones_from(side, 2) && same_size(side.sym_size(1), channels) &&
      (is_surely(side.sym_size(0), 1) || same_size(side.sym_size(0), input.sym_size(0))))
    return 1;
  TORCH_CHECK(side.dim() >= 1 && has_ones_from(side, 1) && same_size(side.sym_size(0), channels),
              "foldnorm: ", name, " has shape ", side.sym_sizes(), ", but must be (", channels,
              ") or (", input.sym_size(0), ", ", channels,
              "), with or without trailing ones, for input of shape ", input.sym_sizes());
  return 0;
}

// As (N, C) or (1, C).
inline Tensor side_as_rows(const Tensor& side, const Tensor& input) {
  return (check_side("a side", side, input) == 1 ? side : side.unsqueeze(0)).flatten(1);
}

// A side where it lies, or a copy if its channels are not adjacent.
class InputSide {
 public:
  InputSide(const MaybeTensor& side, const Tensor& input) {
    if (!present(side)) return;
    const std::int64_t dim = check_side("a side", *side, input);
    const std::int64_t channels = input.size(1);
    held_ = side->stride(dim) == 1 || channels == 1 ? *side : side->contiguous();
    gradient_stride_ = dim == 1 && side->size(0) > 1 ? channels : 0;
    rows_ = {held_.const_data_ptr(), dtype_of(held_), gradient_stride_ != 0 ? held_.stride(0) : 0};
  }

  [[nodiscard]] ConstRows rows() const { return rows_; }
  [[nodiscard]] bool is_for_each_sample() const { return gradient_stride_ != 0; }

  // Of a dense tensor of the side's shape, or of an undefined one.
  [[nodiscard]] Rows gradient(const Tensor& tensor) const {
    return output_rows(tensor, tensor.defined() ? gradient_stride_ : 0);
  }

 private:
  Tensor held_;
  ConstRows rows_;
  std::int64_t gradient_stride_ = 0;
};

}  // namespace foldnorm::binding
