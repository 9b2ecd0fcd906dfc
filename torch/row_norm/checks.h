// What all row norms ask of their input, and their defaults.
#pragma once

#include "common/norm_checks.h"

namespace foldnorm::binding {

inline void check_normalized_shape(const Tensor& input, c10::SymIntArrayRef shape) {
  check_norm_operand("input", input);
  TORCH_CHECK(!shape.empty(),
              "foldnorm: normalized_shape is empty, but needs at least one dimension");
  const auto sizes = input.sym_sizes();
  TORCH_CHECK(
      sizes.size() >= shape.size() && same_shape(sizes.slice(sizes.size() - shape.size()), shape),
      "foldnorm: input has shape ", sizes, ", but must end in normalized_shape, ", shape);
}

inline at::ScalarType row_norm_dtype(MaybeDType given, const Tensor& input, bool centered) {
  return checked_out_dtype(given, input,
                           centered ? autocast_widens("layer_norm") : autocast_widens("rms_norm"));
}

inline double eps_or_default(std::optional<double> eps, const Tensor& normalized) {
  return eps.value_or(working_dtype(normalized) == at::kDouble
                          ? std::numeric_limits<double>::epsilon()
                          : std::numeric_limits<float>::epsilon());
}

}  // namespace foldnorm::binding
