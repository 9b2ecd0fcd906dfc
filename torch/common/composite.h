// What the composite forms share: the operators in ordinary ATen operators. A trace would
// keep any size that they name, so they name neither the batch's nor an image's.
#pragma once

#include "common/routing.h"

namespace foldnorm::binding {

// The dimensions [rank - dims, rank).
inline at::DimVector last_dimensions(const Tensor& tensor, std::int64_t dims) {
  at::DimVector last(dims);
  std::iota(last.begin(), last.end(), tensor.dim() - dims);
  return last;
}

// Without a negative dimension, from which the older ONNX exporter makes a file that is invalid.
inline Tensor channels_to_end(const Tensor& tensor) { return tensor.movedim(1, tensor.dim() - 1); }
inline Tensor channels_from_end(const Tensor& tensor) {
  return tensor.movedim(tensor.dim() - 1, 1);
}

// The result keeps the input's layout, but torch.func's wrappers know only the contiguous one.
inline Tensor laid_out_like(const Tensor& result, const Tensor& input) {
  if (memory_format_of(input) == at::MemoryFormat::Contiguous) return result.contiguous();
  return channels_from_end(channels_to_end(result).contiguous());
}

// A sum that has overflowed would turn whatever it divides into a plausible 0.
inline Tensor nan_if_overflowed(const Tensor& sum) { return sum.nan_to_num(NAN, NAN, NAN); }

// Less its mean over `dims`. Counting from an element keeps a constant exact at any size, and the
// second centring removes what rounding left of the mean.
inline Tensor deviations_over(const Tensor& values, at::IntArrayRef dims) {
  const Tensor fixed = values.detach();
  Tensor first = fixed;
  for (const std::int64_t dim : dims) first = first.slice(dim, 0, 1);
  const Tensor nearly = values - (first + (fixed - first).mean(dims, true));
  return nearly - nearly.mean(dims, true);
}

// The dtype of the composite forms' arithmetic.
inline at::ScalarType working_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace foldnorm::binding
