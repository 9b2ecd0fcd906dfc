#include "api/checks.h"

#include "api/shape.h"
#include "ops/loss_target.h"
#include "ops/row_norm.h"
#include "plan/card.h"

namespace foldnorm::api {
namespace {

template <class Operand>
void check_dtype_of_x(const char* name, const Operand& operand, DType dtype) {
  if (operand.data != nullptr && operand.dtype != dtype)
    refuse(std::string(name) + " must have the dtype of x");
}

// For the forward passes of Tanimoto, which have `results` of `length` elements each.
template <class Args>
bool has_sums_to_take(const Args& args, std::int64_t results, std::int64_t length) {
  const Shape shape(results, length);
  shape.check_needed("x", args.x);
  shape.check_needed("y", args.y);
  if (args.sums == nullptr) Shape(results, 1).need("similarity", args.similarity);
  return results > 0;
}

template <class Args>
bool has_gradients_to_take(const Args& args, std::int64_t results, std::int64_t length) {
  const Shape shape(results, length);
  shape.check_needed("x", args.x);
  shape.check_needed("y", args.y);
  shape.check("grad_x", args.grad_x);
  shape.check("grad_y", args.grad_y);
  check_dtype_of_x("y", args.y, args.x.dtype);
  check_dtype_of_x("grad_x", args.grad_x, args.x.dtype);
  check_dtype_of_x("grad_y", args.grad_y, args.x.dtype);
  if (args.grad_sums == nullptr) {
    shape.need("sums", args.sums);
    shape.need("grad_similarity", args.grad_similarity);
  }
  return !shape.empty() && (args.grad_x.data != nullptr || args.grad_y.data != nullptr);
}

std::int64_t product_of(std::int64_t batches, std::int64_t size) {
  if (batches < 0 || size < 0) refuse("a size is negative");
  return batches * size;
}

void check_adjacent(const char* name, const OverlapLoss& problem, const Strides& strides) {
  if (problem.classes > 1 && problem.positions > 1 && strides[1] != 1 && strides[2] != 1)
    refuse("the classes or the positions of " + std::string(name) + " must be adjacent");
}

Shape check_loss(const OverlapLoss& problem) {
  const int least_classes =
      problem.include_background && problem.activation != Activation::softmax ? 1 : 2;
  if (problem.classes < least_classes || problem.classes > kMaxLossClasses) {
    refuse("classes is " + std::to_string(problem.classes) + ", but must be from " +
           std::to_string(least_classes) + " to " + std::to_string(kMaxLossClasses));
  }
  if (problem.samples < 1 || problem.positions < 1) refuse("a loss needs samples and positions");
  const Shape shape(problem.samples, problem.positions);
  shape.check_needed("input", problem.input);
  check_adjacent("input", problem, problem.input.strides);

  const LossTarget& target = problem.target;
  shape.need("target", target.data);
  check_strides("target", target.strides);
  if (reinterpret_cast<std::uintptr_t>(target.data) % size_of(target.type) != 0)
    refuse("target is not aligned to its elements");
  if (!target.is_labels) {
    check_adjacent("target", problem, target.strides);
  } else if (is_floating(target.type) || (problem.positions > 1 && target.strides[2] != 1)) {
    refuse("labels must be adjacent integers");
  }
  return shape;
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
  check_dtype_of_x("y", args.y, args.x.dtype);
  return has_sums_to_take(args, args.rows, args.width);
}

bool has_work(const TanimotoBackward& args) {
  return has_gradients_to_take(args, args.rows, args.width);
}

bool has_work(const ExactTanimotoForward& args) {
  if (args.problem.width == 0) refuse("exact Tanimoto needs rows that are not empty");
  return has_work(args.problem);
}

bool has_work(const QueryTanimotoBackward& args) {
  const TanimotoBackward& problem = args.problem;
  has_work(problem);
  if (problem.rows == 0 || problem.x.stride != 0 || problem.grad_x.data != nullptr ||
      problem.x.group_rows != 0 || problem.y.group_rows != 0) {
    refuse("a query needs rows that are not in groups, an x with a stride of 0, and no grad_x");
  }
  Shape(1, problem.width).need("grad_query", args.grad_query.data);
  return problem.width > 0;
}

bool has_work(const ColumnTanimotoForward& args) {
  if (args.x.dtype != DType::float32 || args.x.strides[2] != 0)
    check_dtype_of_x("y", args.y, args.x.dtype);
  return has_sums_to_take(args, product_of(args.batches, args.width), args.length);
}

bool has_work(const ColumnTanimotoBackward& args) {
  return has_gradients_to_take(args, product_of(args.batches, args.width), args.length);
}

bool has_work(const PairwiseTanimoto& args) {
  const Shape shape(product_of(args.batches, args.rows), args.columns);
  shape.need("x_squares", args.x_squares);
  shape.need("y_squares", args.y_squares);
  shape.need("products", args.products);
  return !shape.empty();
}

bool has_work(const OverlapLossForward& args) {
  check_loss(args.problem).need("loss", args.loss);
  return true;
}

bool has_work(const OverlapLossBackward& args) {
  const Shape shape = check_loss(args.problem);
  shape.need("sums", args.sums);
  shape.need("grad_loss", args.grad_loss);
  shape.check_needed("gradient", args.gradient);
  check_adjacent("gradient", args.problem, args.gradient.strides);
  if (args.by_target && args.problem.target.is_labels) refuse("labels have no gradient");
  return true;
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
