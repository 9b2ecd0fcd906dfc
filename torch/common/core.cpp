#include "common/core.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <limits>
#include <memory>

namespace foldnorm::binding {
namespace {

void on_torch_threads(std::int64_t count,
                      const std::function<void(std::int64_t, std::int64_t)>& body) {
  at::parallel_for(0, count, 1, body);
}

// NCCL's kernels then run beside ours.
bool is_distributed() {
  const pybind11::gil_scoped_acquire held;
  const auto distributed = pybind11::module_::import("torch.distributed");
  return distributed.attr("is_available")().cast<bool>() &&
         distributed.attr("is_initialized")().cast<bool>();
}

// A large result is fresh memory, and faulting it in 4 KiB at a time takes longer than the kernel.
void ask_for_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  if (tensor.nbytes() < 2 * kHugePage) return;
  void* start = tensor.mutable_data_ptr();
  std::size_t bytes = tensor.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage,
            MADV_HUGEPAGE);  // only advice, so failure is fine
  }
#endif
}

}  // namespace

bool merge_dimensions(const Tensor& tensor, std::int64_t begin, std::int64_t end,
                      std::span<Level> levels) {
  auto level = levels.begin();
  for (std::int64_t dim = end - 1; dim >= begin; --dim) {
    const Level next = {tensor.size(dim), tensor.stride(dim)};
    if (next.size == 1) continue;
    if (level->size > 1 && next.stride == level->size * level->stride) {
      level->size *= next.size;
      continue;
    }
    if (level->size > 1 && ++level == levels.end()) return false;
    *level = next;
  }
  return true;
}

bool is_rocm() {
  static const bool is_rocm = at::detail::getCUDAHooks().hasROCM();
  return is_rocm;
}

bool exports_to_onnx() {
  const pybind11::gil_scoped_acquire held;
  return pybind11::module_::import("foldnorm._leaving").attr("exports_to_onnx")().cast<bool>();
}

DType dtype_of(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(has_kernels(dtype), "foldnorm: a kernel needs float32, float16 or bfloat16, got ",
              dtype);
  if (dtype == at::kFloat) return DType::float32;
  return dtype == at::kHalf ? DType::float16 : DType::bfloat16;
}

Context context_for(const Tensor& tensor) {
  if (tensor.is_cpu()) return {.parallel_for = on_torch_threads};
  TORCH_CHECK(!is_rocm(), "foldnorm has no kernels for ROCm: keep this operator's data on the CPU");
  // Through PyTorch's interfaces, so that one binding serves its builds with and without CUDA.
  const auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
  return {.cuda_device = tensor.get_device(),
          .stream = cuda->getStreamNativeHandle(cuda->getStream(tensor.device())),
          .shares_card = is_distributed};
}

Matrix::Matrix(const Tensor& tensor, std::int64_t dims) {
  const auto sizes = tensor.sizes();
  const std::size_t leading = sizes.size() - dims;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) (dim < leading ? rows : width) *= sizes[dim];
}

std::optional<ConstRows> rows_in_place(const Tensor& tensor, std::int64_t dims) {
  ConstRows rows = {tensor.const_data_ptr(), dtype_of(tensor)};
  if (tensor.is_contiguous()) {
    rows.stride = Matrix(tensor, dims).width;
    return rows;
  }
  const std::int64_t leading = tensor.dim() - dims;
  std::array<Level, 1> within;
  std::array<Level, 2> between;
  if (!merge_dimensions(tensor, leading, tensor.dim(), within) ||
      (within[0].size > 1 && within[0].stride != 1) ||
      !merge_dimensions(tensor, 0, leading, between)) {
    return std::nullopt;
  }
  rows.stride = between[0].stride;
  if (between[1].size > 1) {
    if (between[0].size * between[1].size > std::numeric_limits<std::int32_t>::max())
      return std::nullopt;
    rows.group_rows = static_cast<std::uint32_t>(between[0].size);
    rows.group_stride = between[1].stride;
  }
  return rows;
}

InputRows::InputRows(const Tensor& tensor, std::int64_t dims) {
  if (!tensor.defined()) return;
  std::optional<ConstRows> found = rows_in_place(tensor, dims);
  if (!found) {
    // Rows that only repeat, like the gradient of a sum, are copied once.
    copy_ = tensor;
    for (std::int64_t dim = 0; dim < tensor.dim() - dims; ++dim) {
      if (tensor.stride(dim) == 0) copy_ = copy_.narrow(dim, 0, 1);
    }
    copy_ = copy_.contiguous().expand(tensor.sizes());
    if (!rows_in_place(copy_, dims)) copy_ = copy_.contiguous();
    found = rows_in_place(copy_, dims);
  }
  rows_ = found.value();
}

Tensor allocate(c10::SymIntArrayRef sizes, const Tensor& beside, at::ScalarType dtype,
                at::MemoryFormat format) {
  if (beside.is_cuda()) {  // past the dispatcher, which takes as long as the allocator
    const c10::DeviceGuard guard(beside.device());
    return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes),
                                     at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                     c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype, format);
  }
  return prepared_for_writing(at::empty_symint(sizes, beside.options().dtype(dtype), format));
}

Tensor prepared_for_writing(Tensor tensor) {
  if (tensor.is_cpu()) ask_for_huge_pages(tensor);
  return tensor;
}

Rows output_rows(const Tensor& tensor, std::int64_t width) {
  if (!tensor.defined()) return {};
  return {tensor.mutable_data_ptr(), dtype_of(tensor), width};
}

Vector output_vector(const Tensor& tensor) {
  const Rows rows = output_rows(tensor, 0);
  return {rows.data, rows.dtype};
}

}  // namespace foldnorm::binding
