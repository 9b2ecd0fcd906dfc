// Allocates Tanimoto's results and runs the core. On the meta device it only allocates.
#include <torch/library.h>

#include "foldnorm/tanimoto.h"
#include "operators.h"

namespace foldnorm::binding {
namespace {

Tensors tanimoto_forward(const Tensor& x, const Tensor& y, std::int64_t dims, double eps,
                         bool save) {
  const Tensor similarity = allocate(x.sym_sizes().slice(0, x.dim() - dims), x, at::kFloat);
  const Tensor sums = save ? allocate({similarity.sym_numel(), 3}, x, at::kFloat) : Tensor();
  if (!x.is_meta()) {
    const Matrix matrix(x, dims);
    const InputRows x_rows(x, dims);
    const InputRows y_rows(y, dims);
    run_beside(x,
               TanimotoForward{.rows = matrix.rows,
                               .width = matrix.width,
                               .x = x_rows.rows(),
                               .y = y_rows.rows(),
                               .eps = static_cast<float>(eps),
                               .similarity = similarity.mutable_data_ptr<float>(),
                               .sums = save ? sums.mutable_data_ptr<float>() : nullptr},
               Direction::forward);
  }
  return defined_among({similarity, sums});
}

Tensors tanimoto_backward(const Tensor& grad, const Tensor& x, const Tensor& y, const Tensor& sums,
                          std::int64_t dims, double eps, bool for_x, bool for_y) {
  const Tensor grad_x = for_x ? allocate(x.sym_sizes(), x, x.scalar_type()) : Tensor();
  const Tensor grad_y = for_y ? allocate(x.sym_sizes(), x, x.scalar_type()) : Tensor();
  if (!x.is_meta()) {
    const Matrix matrix(x, dims);
    const InputRows x_rows(x, dims);
    const InputRows y_rows(y, dims);
    const InputRows saved(sums, 2);
    const Tensor for_each_row = grad.dim() == 1 ? grad : grad.reshape(matrix.rows);
    run_beside(x,
               TanimotoBackward{.rows = matrix.rows,
                                .width = matrix.width,
                                .x = x_rows.rows(),
                                .y = y_rows.rows(),
                                .eps = static_cast<float>(eps),
                                .sums = static_cast<const float*>(saved.rows().data),
                                .grad_similarity = for_each_row.const_data_ptr<float>(),
                                .grad_similarity_stride = for_each_row.stride(0),
                                .grad_x = output_rows(grad_x, matrix.width),
                                .grad_y = output_rows(grad_y, matrix.width)},
               Direction::backward);
  }
  return defined_among({grad_x, grad_y});
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_tanimoto_forward", tanimoto_forward);
  library.impl("_tanimoto_backward", tanimoto_backward);
}

}  // namespace foldnorm::binding
