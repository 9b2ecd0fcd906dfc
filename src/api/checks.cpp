#include "api/checks.h"

#include <limits>
#include <stdexcept>

#include "ops/row_norm.h"
#include "plan/card.h"

namespace foldnorm::api {
namespace {

[[noreturn]] void refuse(const std::string& why) {
  throw std::invalid_argument("foldnorm: " + why);
}

struct Shape {
  std::int64_t rows;
  std::int64_t width;

  Shape(std::int64_t rows, std::int64_t width) : rows(rows), width(width) {
    if (rows < 0 || width < 0) {
      refuse("rows and width must not be negative, got " + std::to_string(rows) + " and " +
             std::to_string(width));
    }
  }

  [[nodiscard]] bool empty() const { return rows == 0 || width == 0; }

  void need(const char* name, const void* data) const {
    if (data == nullptr && !empty()) refuse(std::string(name) + " is needed, and is null");
  }

  template <class Operand>
  void check(const char* name, const Operand& operand) const {
    if (reinterpret_cast<std::uintptr_t>(operand.data) % size_of(operand.dtype) != 0) {
      refuse(std::string(name) + " is not aligned to its elements");
    }
    if constexpr (std::is_same_v<Operand, ConstRows>) {
      if (operand.group_rows != 0 && rows > std::numeric_limits<std::int32_t>::max()) {
        refuse(std::string(name) + " has its rows in groups, which needs fewer than 2^31 rows");
      }
    }
    if constexpr (std::is_same_v<Operand, Rows>) {
      if (operand.data != nullptr && rows > 1 && std::abs(operand.stride) < width) {
        refuse("the rows of " + std::string(name) + " overlap: its stride is " +
               std::to_string(operand.stride) + " and the width " + std::to_string(width));
      }
    }
  }

  template <class Operand>
  void check_needed(const char* name, const Operand& operand) const {
    need(name, operand.data);
    check(name, operand);
  }
};

template <class Operand>
void check_dtype_of_x(const char* name, const Operand& operand, DType dtype) {
  if (operand.data != nullptr && operand.dtype != dtype)
    refuse(std::string(name) + " must have the dtype of x");
}

}  // namespace

bool has_work(const RowNormForward& args) {
  const Shape shape(args.rows, args.width);
  shape.check_needed("input", args.input);
  shape.check_needed("output", args.output);
  shape.check("weight", args.weight);
  shape.check("bias", args.bias);
  if (args.residual.data != nullptr || args.sum.data != nullptr) {
    shape.check_needed("residual", args.residual);
    shape.check_needed("sum", args.sum);
  }
  return !shape.empty();
}

bool has_work(const RowNormBackward& args) {
  const Shape shape(args.rows, args.width);
  shape.check_needed("input", args.input);
  shape.check_needed("grad_output", args.grad_output);
  shape.check("grad_sum", args.grad_sum);
  shape.check("weight", args.weight);
  shape.check("grad_input", args.grad_input);
  shape.check("grad_residual", args.grad_residual);
  shape.check("grad_weight", args.grad_weight);
  shape.check("grad_bias", args.grad_bias);
  shape.need("rstd", args.rstd);
  if (args.norm == Norm::layer) shape.need("mean", args.mean);
  // Without rows, parameter gradients are still zeros to write.
  return args.width > 0 &&
         (parameter_gradients(args) > 0 || (args.rows > 0 && wants_input_gradient(args)));
}

bool has_work(const TanimotoForward& args) {
  const Shape shape(args.rows, args.width);
  shape.check_needed("x", args.x);
  shape.check_needed("y", args.y);
  check_dtype_of_x("y", args.y, args.x.dtype);
  Shape(args.rows, 1).need("similarity", args.similarity);
  return args.rows > 0;
}

bool has_work(const TanimotoBackward& args) {
  const Shape shape(args.rows, args.width);
  shape.check_needed("x", args.x);
  shape.check_needed("y", args.y);
  shape.check("grad_x", args.grad_x);
  shape.check("grad_y", args.grad_y);
  check_dtype_of_x("y", args.y, args.x.dtype);
  check_dtype_of_x("grad_x", args.grad_x, args.x.dtype);
  check_dtype_of_x("grad_y", args.grad_y, args.x.dtype);
  shape.need("sums", args.sums);
  shape.need("grad_similarity", args.grad_similarity);
  return !shape.empty() && (args.grad_x.data != nullptr || args.grad_y.data != nullptr);
}

void check_workspace(Workspace workspace, std::size_t needed) {
  if (needed == 0) return;
  if (workspace.size() < needed) {
    refuse("the workspace has " + std::to_string(workspace.size()) + " bytes, and needs " +
           std::to_string(needed));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data()) % plan::kPackBytes != 0) {
    refuse("the workspace is not aligned to 16 bytes");
  }
}

}  // namespace foldnorm::api
