// Tanimoto similarity as users call it: checks, conversion, broadcasting and `dim`.
#include <torch/library.h>

#include "tanimoto/composite.h"
#include "tanimoto/exact.h"

namespace foldnorm::binding {
namespace {

// In ascending order.
at::DimVector summed_dimensions(at::OptionalIntArrayRef dim, std::int64_t rank) {
  at::DimVector summed;
  if (!dim) {
    for (std::int64_t each = rank == 1 ? 0 : 1; each < rank; ++each) summed.push_back(each);
    return summed;
  }
  TORCH_CHECK(!dim->empty(),
              "foldnorm: dim is empty, but must name at least one dimension, or be None");
  for (const std::int64_t each : *dim) {
    TORCH_CHECK_INDEX(each >= -rank && each < rank, "foldnorm: dim is ", each,
                      ", but must be from ", -rank, " to ", rank - 1);
    summed.push_back(each < 0 ? each + rank : each);
  }
  std::sort(summed.begin(), summed.end());
  TORCH_CHECK(std::adjacent_find(summed.begin(), summed.end()) == summed.end(), "foldnorm: dim is ",
              *dim, ", but must not name a dimension twice");
  return summed;
}

// Two tensors of one dtype and rank, and what is summed.
struct TanimotoProblem {
  Tensor x;
  Tensor y;
  at::DimVector dims;
  bool keeps;
  // The kernels can repeat only x across columns, so a smaller y takes its place.
  bool is_swapped = false;

  TanimotoProblem(const Tensor& first, const Tensor& second, at::OptionalIntArrayRef dim,
                  bool keepdim, bool exact)
      : keeps(keepdim && std::max(first.dim(), second.dim()) > 0) {
    check_real("x", first);
    check_real("y", second);
    check_same_device("y", second, "x", first);
    check_broadcast(first, second);
    at::ScalarType dtype = common_dtype(first, second);
    // The order of exact sums follows the strides that the conversion gives.
    if (exact && dtype != at::kDouble && !(first.is_contiguous() && second.is_contiguous()))
      dtype = at::kFloat;
    x = converted(first, dtype);
    y = converted(second, dtype);
    const auto rank = std::max<std::int64_t>({x.dim(), y.dim(), 1});
    while (x.dim() < rank) x = x.unsqueeze(0);
    while (y.dim() < rank) y = y.unsqueeze(0);
    dims = summed_dimensions(dim, rank);
    is_swapped = !exact && !is_broadcast(x, y) && is_broadcast(y, x);
    if (is_swapped) std::swap(x, y);
  }

  [[nodiscard]] Tensor shaped(const Tensor& result) const {
    return keeps ? with_summed_dimensions(result, dims) : result;
  }
};

Tensor run_tanimoto_forward(const TanimotoProblem& problem, std::optional<double> eps, bool exact) {
  static const auto forward = find_operator<TanimotoForwardOp>("foldnorm::_tanimoto_forward");
  return forward.call(problem.x, problem.y, problem.dims, eps, !eps, exact)[0];
}

Tensor tanimoto(const Tensor& x, const Tensor& y, at::OptionalIntArrayRef dim, double eps,
                bool keepdim, bool exact) {
  const TanimotoProblem problem(x, y, dim, keepdim, exact);
  // Within an operator, the eager expression is safe from a compiler that would fuse it.
  const bool is_opaque =
      exact ? !is_inside_transform() && may_be_opaque(problem.x) && may_be_opaque(problem.y)
            : kernels_serve(problem.x, problem.y);
  if (is_opaque) return problem.shaped(run_tanimoto_forward(problem, eps, exact));
  if (exact) log_eager_expression("the tensors are transformed, or on another device");
  const TanimotoSums sums(problem.x, problem.y, problem.dims);
  return problem.shaped(exact ? sums.eager_similarity(eps) : sums.similarity(eps));
}

Tensors tanimoto_sums(const Tensor& x, const Tensor& y, at::OptionalIntArrayRef dim, bool keepdim) {
  const TanimotoProblem problem(x, y, dim, keepdim, false);
  Tensors sums;
  if (kernels_serve(problem.x, problem.y)) {
    // Unlike views, these parts can each be changed without autograd doubting the others.
    sums = run_tanimoto_forward(problem, std::nullopt, false).unsafe_split(1);
    for (Tensor& each : sums) each = at::_unsafe_view_symint(each, each.sym_sizes().slice(1));
  } else {
    sums = TanimotoSums(problem.x, problem.y, problem.dims).stacked().unbind();
    for (Tensor& each : sums) each = each.clone();
  }
  const auto pick = [&](int index) { return problem.shaped(sums[index]); };
  return {pick(0), pick(problem.is_swapped ? 2 : 1), pick(problem.is_swapped ? 1 : 2)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  define_operator(
      library,
      "tanimoto(Tensor x, Tensor y, int[]? dim, float eps, bool keepdim, bool exact=False) "
      "-> Tensor");
  define_operator(library,
                  "tanimoto_sums(Tensor x, Tensor y, int[]? dim, bool keepdim) -> Tensor[]");
  define_operator(
      library,
      "_tanimoto_forward(Tensor x, Tensor y, int[] dims, float? eps, bool save, bool exact) "
      "-> Tensor[]");
  define_operator(
      library,
      "_tanimoto_backward(Tensor grad, Tensor x, Tensor y, Tensor? sums, int[] dims, float eps, "
      "bool for_x, bool for_y) -> Tensor[]");
  define_operator(library, "pairwise_tanimoto(Tensor x, Tensor? y, float eps) -> Tensor");
  define_operator(library, "_pairwise_tanimoto(Tensor x, Tensor y, float eps) -> Tensor");
  implement_composite(library, "tanimoto", tanimoto);
  implement_composite(library, "tanimoto_sums", tanimoto_sums);
}

}  // namespace foldnorm::binding
