// Tanimoto similarity as users call it: checks, conversion, broadcasting and `dim`.
#include <ATen/ExpandUtils.h>
#include <torch/library.h>

#include "tanimoto_composite.h"

namespace foldnorm::binding {
namespace {

void check_tanimoto(const Tensor& x, const Tensor& y) {
  for (const auto& [name, tensor] : {std::pair{"x", &x}, std::pair{"y", &y}}) {
    check_dense(name, *tensor);
    TORCH_CHECK(!tensor->is_complex(), "foldnorm: ", name, " must have a real dtype, got ",
                tensor->scalar_type());
  }
  check_same_device("y", y, "x", x);
  for (std::int64_t dim = -std::min(x.dim(), y.dim()); dim < 0; ++dim) {
    TORCH_CHECK(x.sym_size(dim) == y.sym_size(dim) || x.sym_size(dim) == 1 || y.sym_size(dim) == 1,
                "foldnorm: x has shape ", x.sym_sizes(), " and y has shape ", y.sym_sizes(),
                ", but they must broadcast together");
  }
}

at::ScalarType common_dtype(const Tensor& x, const Tensor& y) {
  if (x.scalar_type() == at::kDouble || y.scalar_type() == at::kDouble) return at::kDouble;
  return x.scalar_type() == y.scalar_type() && has_kernels(x.scalar_type()) ? x.scalar_type()
                                                                            : at::kFloat;
}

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

// The order that puts the summed dimensions last. Among themselves they follow the memory of `x`,
// since a sum has no order, so channels-last rows are contiguous.
at::DimVector summed_last(const Tensor& x, at::DimVector summed) {
  at::DimVector order;
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (!std::binary_search(summed.begin(), summed.end(), dim)) order.push_back(dim);
  }
  std::stable_sort(summed.begin(), summed.end(), [&](std::int64_t a, std::int64_t b) {
    return x.sym_stride(a) > x.sym_stride(b);
  });
  order.append(summed.begin(), summed.end());
  return order;
}

Tensor tanimoto(const Tensor& first, const Tensor& second, at::OptionalIntArrayRef dim, double eps,
                bool keepdim) {
  check_tanimoto(first, second);
  const at::ScalarType dtype = common_dtype(first, second);
  Tensor x = first.scalar_type() == dtype ? first : first.to(dtype);
  Tensor y = second.scalar_type() == dtype ? second : second.to(dtype);
  if (x.sym_sizes() != y.sym_sizes()) {
    const auto shape = at::infer_size_symdimvector(x.sym_sizes(), y.sym_sizes());
    x = x.expand_symint(shape);
    y = y.expand_symint(shape);
  }
  if (x.dim() == 0) return tanimoto(x.unsqueeze(0), y.unsqueeze(0), dim, eps, false);

  const at::DimVector summed = summed_dimensions(dim, x.dim());
  const at::DimVector order = summed_last(x, summed);
  if (!std::is_sorted(order.begin(), order.end())) {
    x = x.permute(order);
    y = y.permute(order);
  }
  static const auto forward = find_operator<TanimotoForwardOp>("foldnorm::_tanimoto_forward");
  const std::int64_t dims = std::ssize(summed);
  Tensor similarity = kernels_serve(x, y) ? forward.call(x, y, dims, eps, false)[0]
                                          : composite_tanimoto(x, y, dims, eps);
  if (keepdim) {
    for (const std::int64_t each : summed) similarity = similarity.unsqueeze(each);
  }
  return similarity;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeImplicitAutograd, library) {
  library.impl("tanimoto", tanimoto);
}
TORCH_LIBRARY_IMPL(foldnorm, FuncTorchBatchedDecomposition, library) {
  library.impl("tanimoto", tanimoto);
}

}  // namespace foldnorm::binding
