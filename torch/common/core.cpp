#include "common/core.h"

#include <ATen/Parallel.h>
#include <ATen/cuda/EmptyTensor.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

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

DType dtype_of(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(has_kernels(dtype), "foldnorm: a kernel needs float32, float16 or bfloat16, got ",
              dtype);
  if (dtype == at::kFloat) return DType::float32;
  return dtype == at::kHalf ? DType::float16 : DType::bfloat16;
}

Context context_for(const Tensor& tensor) {
  if (tensor.is_cpu()) return {.parallel_for = on_torch_threads};
  Context context = {.cuda_device = tensor.get_device(), .shares_card = is_distributed};
#ifdef USE_CUDA
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(context.cuda_device, &context.stream) ==
                  AOTI_TORCH_SUCCESS,
              "foldnorm: PyTorch gave no current stream for ", tensor.device());
#endif
  return context;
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
#ifdef USE_CUDA
  // Past the dispatcher, which takes as long as the allocator.
  if (beside.is_cuda())
    return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes), dtype, beside.device(), format);
#endif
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
