// A row norm's epilogue as the kernels' operators carry it, and in ordinary ATen operators.
#pragma once

#include "common/activations.h"
#include "foldnorm/row_norm.h"

namespace foldnorm::binding {

// One number for each member of Epilogue, or None if all have their defaults. Exported programs
// hold these lists, so a new member goes at the end, and a list may lack it.
using EpilogueList = std::optional<at::ArrayRef<double>>;

struct Epilogue {
  Gate activation = Gate::none;
  // If not 0, a row becomes length · x / max(‖x‖, least_length).
  double length = 0;
  double least_length = 0;

  static Epilogue from_list(EpilogueList list) {
    if (!list) return {};
    TORCH_CHECK(list->size() == 3, "foldnorm: epilogue is ", *list, ", but must have 3 values");
    return {checked_option("gate", std::llround(list->front()), Gate::gelu), (*list)[1],
            (*list)[2]};
  }

  [[nodiscard]] std::optional<std::array<double, 3>> as_list() const {
    if (!is_fused(for_core())) return std::nullopt;
    return {{static_cast<double>(activation), length, least_length}};
  }

  [[nodiscard]] RowEpilogue for_core() const {
    if (length == 0) return {activation};
    return {activation, static_cast<float>(length), static_cast<float>(length / least_length)};
  }
};

// `affine` is the result of the weight and bias.
inline Tensor composite_epilogue(const Epilogue& epilogue, const Tensor& affine) {
  return composite_activation(epilogue.activation, affine);
}

inline Tensor composite_affine_gradient(const Epilogue& epilogue, const Tensor& grad,
                                        const Tensor& affine) {
  return composite_activation_gradient(epilogue.activation, grad, affine);
}

}  // namespace foldnorm::binding
