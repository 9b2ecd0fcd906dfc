// Whether a tensor still has the bytes that its shape and strides promise.
#pragma once

#include <ATen/core/Tensor.h>

namespace foldnorm {

// Wrappers, fake tensors and lazy zeros have no bytes of their own.
inline bool has_own_bytes(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kStandIns({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                           Key::FuncTorchGradWrapper, Key::Batched,
                                           Key::ZeroTensor});
  return !tensor.key_set().has_any(kStandIns) && (tensor.is_cuda() || tensor.is_cpu()) &&
         tensor.has_storage();
}

// From the first element to just past the last.
inline std::int64_t elements_spanned(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel();
  std::int64_t span = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return span;
}

inline void check_stored(const char* name, const at::Tensor& tensor) {
  if (!has_own_bytes(tensor) || tensor.numel() == 0) return;
  const std::size_t needed =
      (tensor.storage_offset() + elements_spanned(tensor)) * tensor.element_size();
  TORCH_CHECK(tensor.storage().nbytes() >= needed, "foldnorm: ", name, " has shape ",
              tensor.sizes(), " and needs ", needed, " bytes of storage, but has ",
              tensor.storage().nbytes(),
              ". Its storage was freed or shrunk, as happens to a sharded or offloaded parameter "
              "that has not been gathered");
}

}  // namespace foldnorm
