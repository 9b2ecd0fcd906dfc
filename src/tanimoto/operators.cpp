// The public functions of Tanimoto similarity, and the checks of their arguments.
#include "common/entry_points.h"
#include "tanimoto/plan/columns.h"
#include "tanimoto/plan/exact.h"
#include "tanimoto/plan/forced.h"
#include "tanimoto/plan/rows.h"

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

template <class Args>
std::optional<plan::TanimotoPlan> plan_of_similarity(const Args& args, const Context& context,
                                                     plan::ArchitectureOn architecture_on) {
  if (!has_work(args) || context.cuda_device < 0) return std::nullopt;
  const plan::Card card = cuda::usable_card(context);
  return cuda_plan<plan::TanimotoForced>(
      args, context, plan::for_architecture(card, architecture_on(context.cuda_device)));
}

}  // namespace

template <>
constexpr bool kRunsOnCpu<ExactTanimotoForward> = false;
template <>
constexpr bool kRunsOnCpu<QueryTanimotoBackward> = false;

// PyTorch's order of additions follows the whole card, in a part of it too.
template <>
constexpr bool kPlansForAllSms<ExactTanimotoForward> = true;

template <>
bool has_work(const TanimotoForward& args) {
  check_dtype_of_x("y", args.y, args.x.dtype);
  return has_sums_to_take(args, args.rows, args.width);
}

template <>
bool has_work(const TanimotoBackward& args) {
  return has_gradients_to_take(args, args.rows, args.width);
}

template <>
bool has_work(const ExactTanimotoForward& args) {
  if (args.problem.width == 0) refuse("exact Tanimoto needs rows that are not empty");
  return has_work(args.problem);
}

template <>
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

template <>
bool has_work(const ColumnTanimotoForward& args) {
  if (args.x.dtype != DType::float32 || args.x.strides[2] != 0)
    check_dtype_of_x("y", args.y, args.x.dtype);
  return has_sums_to_take(args, product_of(args.batches, args.width), args.length);
}

template <>
bool has_work(const ColumnTanimotoBackward& args) {
  return has_gradients_to_take(args, product_of(args.batches, args.width), args.length);
}

template <>
bool has_work(const PairwiseTanimoto& args) {
  const Shape shape(product_of(args.batches, args.rows), args.columns);
  shape.need("x_squares", args.x_squares);
  shape.need("y_squares", args.y_squares);
  shape.need("products", args.products);
  return !shape.empty();
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(TanimotoForward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(TanimotoBackward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(ExactTanimotoForward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(QueryTanimotoBackward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(ColumnTanimotoForward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(ColumnTanimotoBackward, TanimotoForced)
FOLDNORM_DEFINE_OPERATOR(PairwiseTanimoto, TanimotoForced)

std::optional<plan::TanimotoPlan> plan::checked_plan(const TanimotoForward& args,
                                                     const Context& context,
                                                     ArchitectureOn architecture_on) {
  return api::plan_of_similarity(args, context, architecture_on);
}

std::optional<plan::TanimotoPlan> plan::checked_plan(const TanimotoBackward& args,
                                                     const Context& context,
                                                     ArchitectureOn architecture_on) {
  if (args.grad_sums != nullptr)
    throw std::invalid_argument("foldnorm: a Similarity takes no grad_sums");
  return api::plan_of_similarity(args, context, architecture_on);
}

}  // namespace foldnorm
