// What is asked of a tensor before anything reads it. The kernels' own operators ask again, since
// saved programs call them directly and a tensor can change between forward and backward.
#pragma once

#include "common/core.h"
#include "include/foldnorm/torch_storage.h"

namespace foldnorm::binding {

// A size that only a run will know, as after x[mask], is taken to fit and is asserted there.
bool same_size(const c10::SymInt& a, const c10::SymInt& b);
bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b);
bool sizes_broadcast(const c10::SymInt& a, const c10::SymInt& b);

// False for a size that only a run will know.
inline bool is_surely(const c10::SymInt& size, std::int64_t value) {
  return size.is_heap_allocated() ? TORCH_GUARD_OR_FALSE(size.sym_eq(value))
                                  : size.as_int_unchecked() == value;
}

// Channels-last if its strides are in that order, and else contiguous.
at::MemoryFormat memory_format_of(const Tensor& tensor);

// Strided, and with the storage that its elements need. An undefined tensor passes.
void check_dense(const char* name, const Tensor& tensor);
void check_real(const char* name, const Tensor& tensor);

inline void check_same_device(const char* name, const Tensor& tensor, const char* other_name,
                              const Tensor& other) {
  TORCH_CHECK(tensor.device() == other.device(), "foldnorm: ", name, " is on ", tensor.device(),
              " and ", other_name, " is on ", other.device(),
              ", but they must be on the same device");
}

inline bool has_kernels(c10::Device device) {
  return device.is_cuda() ? !is_rocm() : device.is_cpu() || device.is_meta();
}

void check_kernel_dtype(const char* name, at::ScalarType dtype);

// Whether it starts on a multiple of its element's size. A tensor that is mapped from a file, as
// safetensors' are, may not.
inline bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % tensor.element_size() == 0;
}

// The operands of one kernel. Each is checked, and is given back as the kernel can read it: itself,
// or an aligned copy.
class KernelOperands {
 public:
  // The tensor whose device the kernel runs on.
  KernelOperands(const char* name, const Tensor& first);

  [[nodiscard]] Tensor any(const char* name, const Tensor& tensor) const;
  [[nodiscard]] Tensor any(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) const;

  // Float32, float16 or bfloat16.
  [[nodiscard]] Tensor floating(const char* name, const Tensor& tensor) const;
  [[nodiscard]] Tensor floating(const char* name, const Tensor& tensor,
                                c10::SymIntArrayRef shape) const;
  [[nodiscard]] MaybeTensor floating(const char* name, const MaybeTensor& tensor,
                                     c10::SymIntArrayRef shape) const;

  [[nodiscard]] Tensor float32(const char* name, const Tensor& tensor,
                               c10::SymIntArrayRef shape) const;
  [[nodiscard]] MaybeTensor float32(const char* name, const MaybeTensor& tensor,
                                    c10::SymIntArrayRef shape) const;

 private:
  const char* first_name_;
  const Tensor& first_;
};

// One of the values of an enum, from a list of options.
template <class Enum>
Enum checked_option(const char* name, std::int64_t value, Enum last) {
  TORCH_CHECK(value >= 0 && value <= static_cast<std::int64_t>(last), "foldnorm: options has ",
              value, " for the ", name, ", but must have 0 to ", static_cast<int>(last));
  return static_cast<Enum>(value);
}

}  // namespace foldnorm::binding
