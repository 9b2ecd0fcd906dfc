// Hands (N, C, ...) tensors to the core, which indexes them by sample, channel and position.
#pragma once

#include "common/operands.h"

namespace foldnorm::binding {

inline std::int64_t positions_of(const Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(2));
}

inline Tensor image_like(const Tensor& input, at::ScalarType dtype) {
  return allocate(input.sym_sizes(), input, dtype, memory_format_of(input));
}

// The tensor where it lies, or a copy in `format` if the core cannot address it.
class InputVolume {
 public:
  InputVolume(const Tensor& tensor, at::MemoryFormat format);

  // Also a copy if the tensor is dense in another order than `other`.
  static InputVolume along(const Tensor& other, const Tensor& tensor);

  [[nodiscard]] ConstVolume volume() const { return volume_; }

 private:
  Tensor copy_;
  ConstVolume volume_;
};

// Of a dense tensor, or of an undefined one.
Volume output_volume(const Tensor& tensor);

}  // namespace foldnorm::binding
