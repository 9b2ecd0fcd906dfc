// A row norm's epilogue as the kernels' operators carry it, and in ordinary ATen operators.
#pragma once

#include "common/activations.h"
#include "foldnorm/row_norm.h"

namespace foldnorm::binding {

// One number for each member of RowEpilogue, or None if all have their defaults. Exported programs
// hold these lists, so a new member goes at the end, and a list may lack it.
using EpilogueList = std::optional<at::ArrayRef<double>>;

inline std::optional<std::array<double, 1>> as_list(const RowEpilogue& epilogue) {
  if (!is_fused(epilogue)) return std::nullopt;
  return {{static_cast<double>(epilogue.activation)}};
}

inline RowEpilogue epilogue_of(EpilogueList list) {
  if (!list) return {};
  TORCH_CHECK(list->size() == 1, "foldnorm: epilogue is ", *list, ", but must have 1 value");
  return {.activation = checked_option("gate", std::llround(list->front()), Gate::gelu)};
}

// `affine` is the result of the weight and bias.
inline Tensor composite_epilogue(const RowEpilogue& epilogue, const Tensor& affine) {
  return composite_activation(epilogue.activation, affine);
}

inline Tensor composite_affine_gradient(const RowEpilogue& epilogue, const Tensor& grad,
                                        const Tensor& affine) {
  return composite_activation_gradient(epilogue.activation, grad, affine);
}

}  // namespace foldnorm::binding
