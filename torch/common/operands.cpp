#include "common/operands.h"

namespace foldnorm::binding {
namespace {

// By bytes, since PyTorch's own kernels may need the alignment too.
Tensor aligned_copy(const Tensor& tensor) {
  const std::int64_t size = tensor.element_size();
  Tensor bytes = at::empty({0}, tensor.options().dtype(at::kByte));
  bytes.set_(tensor.storage(), tensor.storage_offset() * size, {elements_spanned(tensor) * size});
  return bytes.clone().view(tensor.scalar_type()).as_strided(tensor.sizes(), tensor.strides());
}

}  // namespace

bool same_size(const c10::SymInt& a, const c10::SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated())
    return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::ranges::equal(a, b, same_size);
}

bool sizes_broadcast(const c10::SymInt& a, const c10::SymInt& b) {
  return is_surely(a, 1) || is_surely(b, 1) || same_size(a, b);
}

at::MemoryFormat memory_format_of(const Tensor& tensor) {
  const auto is_known = [](const c10::SymInt& size) {
    return !size.is_heap_allocated() || size.has_hint();
  };
  if (std::ranges::all_of(tensor.sym_sizes(), is_known)) {
    return tensor.suggest_memory_format();
  }
  // PyTorch's own answer would ask whether a size that only a run knows is 0.
  if ((tensor.dim() != 4 && tensor.dim() != 5) || !is_surely(tensor.sym_stride(1), 1))
    return at::MemoryFormat::Contiguous;
  at::DimVector outwards = {1};
  for (std::int64_t dim = tensor.dim() - 1; dim > 1; --dim) outwards.push_back(dim);
  outwards.push_back(0);
  c10::SymInt least = 1;
  for (const std::int64_t dim : outwards) {
    if (!TORCH_GUARD_OR_TRUE(tensor.sym_stride(dim).sym_ge(least)))
      return at::MemoryFormat::Contiguous;
    least = tensor.sym_stride(dim) * tensor.sym_size(dim);
  }
  return tensor.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

void check_dense(const char* name, const Tensor& tensor) {
  if (!tensor.defined()) return;
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
              "foldnorm: ", name, " must be a dense tensor, got ",
              tensor.is_nested()      ? "a nested one"
              : tensor.is_quantized() ? "a quantized one"
                                      : c10::str("layout ", tensor.layout()));
  check_stored(name, tensor);
}

void check_real(const char* name, const Tensor& tensor) {
  check_dense(name, tensor);
  TORCH_CHECK(!tensor.is_complex(), "foldnorm: ", name, " must have a real dtype, got ",
              tensor.scalar_type());
}

void check_kernel_dtype(const char* name, at::ScalarType dtype) {
  TORCH_CHECK(has_kernels(dtype), "foldnorm: ", name, " must be float32, float16 or bfloat16, got ",
              dtype);
}

KernelOperands::KernelOperands(const char* name, const Tensor& first)
    : first_name_(name), first_(first) {
  TORCH_CHECK(first.defined(), "foldnorm: ", name, " must be a tensor, got None");
  TORCH_CHECK(has_kernels(first.device()), "foldnorm: ", name,
              " must be on the CPU or a CUDA device, got ", first.device());
}

Tensor KernelOperands::any(const char* name, const Tensor& tensor) const {
  TORCH_CHECK(tensor.defined(), "foldnorm: ", name, " must be a tensor, got None");
  check_dense(name, tensor);
  check_same_device(name, tensor, first_name_, first_);
  return !has_own_bytes(tensor) || is_aligned(tensor) ? tensor : aligned_copy(tensor);
}

Tensor KernelOperands::any(const char* name, const Tensor& tensor,
                           c10::SymIntArrayRef shape) const {
  Tensor readable = any(name, tensor);
  TORCH_CHECK(same_shape(tensor.sym_sizes(), shape), "foldnorm: ", name, " has shape ",
              tensor.sym_sizes(), ", but must have ", shape, " beside ", first_name_, " of shape ",
              first_.sym_sizes());
  return readable;
}

Tensor KernelOperands::floating(const char* name, const Tensor& tensor) const {
  check_kernel_dtype(name, tensor.scalar_type());
  return any(name, tensor);
}

Tensor KernelOperands::floating(const char* name, const Tensor& tensor,
                                c10::SymIntArrayRef shape) const {
  check_kernel_dtype(name, tensor.scalar_type());
  return any(name, tensor, shape);
}

MaybeTensor KernelOperands::floating(const char* name, const MaybeTensor& tensor,
                                     c10::SymIntArrayRef shape) const {
  return present(tensor) ? MaybeTensor(floating(name, *tensor, shape)) : std::nullopt;
}

Tensor KernelOperands::float32(const char* name, const Tensor& tensor,
                               c10::SymIntArrayRef shape) const {
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "foldnorm: ", name, " must be float32, got ",
              tensor.scalar_type());
  return any(name, tensor, shape);
}

MaybeTensor KernelOperands::float32(const char* name, const MaybeTensor& tensor,
                                    c10::SymIntArrayRef shape) const {
  return present(tensor) ? MaybeTensor(float32(name, *tensor, shape)) : std::nullopt;
}

}  // namespace foldnorm::binding
