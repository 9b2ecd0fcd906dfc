// What the norms ask of their operands, and the dtype that they give.
#pragma once

#include <ATen/autocast_mode.h>

#include "common/composite.h"

namespace foldnorm::binding {

inline bool is_norm_dtype(at::ScalarType dtype) {
  return has_kernels(dtype) || dtype == at::kDouble;
}

inline void check_norm_operand(const char* name, const Tensor& tensor) {
  check_dense(name, tensor);
  TORCH_CHECK(is_norm_dtype(tensor.scalar_type()), "foldnorm: ", name,
              " must be float32, float16, bfloat16 or float64, got ", tensor.scalar_type());
}

inline void check_companion(const char* name, const MaybeTensor& tensor, const Tensor& input,
                            const char* shape_name, c10::SymIntArrayRef shape) {
  if (!present(tensor)) return;
  check_norm_operand(name, *tensor);
  check_same_device(name, *tensor, "input", input);
  TORCH_CHECK(same_shape(tensor->sym_sizes(), shape), "foldnorm: ", name, " has shape ",
              tensor->sym_sizes(), ", but must have ", shape_name, ", ", shape);
}

inline void check_for_each_channel(const char* name, const MaybeTensor& tensor,
                                   const Tensor& input) {
  check_companion(name, tensor, input, "one value for each channel of input",
                  input.sym_sizes().slice(1, 1));
}

inline void check_batch_of_images(const Tensor& input) {
  check_norm_operand("input", input);
  TORCH_CHECK(input.dim() == 4, "foldnorm: input has shape ", input.sym_sizes(),
              ", but must be (N, C, H, W)");
}

inline void check_groups(const Tensor& input, std::int64_t groups) {
  TORCH_CHECK(groups > 0 && input.sym_size(1) % groups == 0, "foldnorm: input has shape ",
              input.sym_sizes(), " and there are ", groups,
              " groups, but their number must be positive and divide the ", input.sym_size(1),
              " channels");
}

inline void check_has_channels(const Tensor& input) {
  TORCH_CHECK(input.dim() >= 2, "foldnorm: input has shape ", input.sym_sizes(),
              ", but must be (N, C, ...)");
}

// Asks the installed PyTorch's own list, which differs between versions.
consteval bool autocast_widens(std::string_view name) {
#define FOLDNORM_IS_NAME(op, ...) || name == #op
  return false AT_FORALL_FP32(FOLDNORM_IS_NAME);  // NOLINT(readability-simplify-boolean-expr)
#undef FOLDNORM_IS_NAME
}

// `widened` is whether autocast runs PyTorch's own operator in float32.
inline at::ScalarType checked_out_dtype(MaybeDType given, const Tensor& input, bool widened) {
  if (given) {
    TORCH_CHECK(is_norm_dtype(*given),
                "foldnorm: out_dtype must be float32, float16, bfloat16 or float64, got ", *given);
    return *given;
  }
  if (widened && input.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA))
    return working_dtype(input);
  return input.scalar_type();
}

}  // namespace foldnorm::binding
