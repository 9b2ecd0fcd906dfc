// Hands tensors to the core: dtypes, rows, the stream or threads, and the workspace.
#pragma once

#include <ATen/ATen.h>

#include <array>
#include <optional>

#include "common/plan_log.h"
#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm::binding {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

inline bool present(const MaybeTensor& tensor) { return tensor.has_value() && tensor->defined(); }

inline bool has_kernels(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

// PyTorch calls AMD's cards CUDA devices too.
bool is_rocm();

bool exports_to_onnx();

DType dtype_of(const Tensor& tensor);
Context context_for(const Tensor& tensor);

// A tensor seen as a matrix whose rows are its last `dims` dimensions.
struct Matrix {
  std::int64_t rows = 1;
  std::int64_t width = 1;

  Matrix(const Tensor& tensor, std::int64_t dims);
};

// A run of dimensions that one stride walks through.
struct Level {
  std::int64_t size = 1;
  std::int64_t stride = 0;
};

// Merges dimensions [begin, end) into `levels`, innermost first. False if they need more.
bool merge_dimensions(const Tensor& tensor, std::int64_t begin, std::int64_t end,
                      std::span<Level> levels);

// The rows of a tensor where they lie, if the core can address them.
std::optional<ConstRows> rows_in_place(const Tensor& tensor, std::int64_t dims);

// The rows of a tensor, from a copy if they cannot be read where they lie.
class InputRows {
 public:
  InputRows(const Tensor& tensor, std::int64_t dims);
  InputRows(const MaybeTensor& tensor, std::int64_t dims)
      : InputRows(present(tensor) ? *tensor : Tensor(), dims) {}

  [[nodiscard]] ConstRows rows() const { return rows_; }
  [[nodiscard]] ConstVector vector() const { return {rows_.data, rows_.dtype}; }

 private:
  Tensor copy_;
  ConstRows rows_;
};

// A new dense tensor, on any device and with symbolic sizes too.
Tensor allocate(c10::SymIntArrayRef sizes, const Tensor& beside, at::ScalarType dtype,
                at::MemoryFormat format = at::MemoryFormat::Contiguous);

// For a result that was allocated in another way.
Tensor prepared_for_writing(Tensor tensor);

// Of a tensor from allocate(), or of an undefined one.
Rows output_rows(const Tensor& tensor, std::int64_t width);
Vector output_vector(const Tensor& tensor);

inline float* floats_of(const Tensor& tensor, std::int64_t first = 0) {
  return tensor.defined() ? tensor.mutable_data_ptr<float>() + first : nullptr;
}

template <class Args>
void run_with_workspace(const Tensor& beside, const Args& args, const Context& context) {
  Tensor workspace;
  run_with(args, context, [&](std::size_t bytes) {
    workspace = allocate({static_cast<std::int64_t>(bytes)}, beside, at::kByte);
    return Workspace(static_cast<std::byte*>(workspace.mutable_data_ptr()), bytes);
  });
}

// A tensor's context, with the choices that the plan log forces.
class WatchedContext {
 public:
  WatchedContext(const Tensor& tensor, Direction direction) : context_(context_for(tensor)) {
    if (!PlanLog::active()) return;
    forced_ = PlanLog::forced(direction);
    context_.forced_plan = forced_;
  }
  WatchedContext(const WatchedContext&) = delete;
  WatchedContext& operator=(const WatchedContext&) = delete;

  const Context& operator*() const { return context_; }

 private:
  std::string forced_;
  Context context_;
};

// Runs an operator on the device of `beside`, under the eyes of the plan log.
template <class Args>
void run_beside(const Tensor& beside, const Args& args, Direction direction) try {
  const WatchedContext context(beside, direction);
  if (PlanLog::active()) PlanLog::add(describe(args, *context));
  run_with_workspace(beside, args, *context);
} catch (const std::invalid_argument& error) {
  TORCH_CHECK(false, error.what());  // a RuntimeError, however the operator was entered
}

}  // namespace foldnorm::binding
