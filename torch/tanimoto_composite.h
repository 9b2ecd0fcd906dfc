// Tanimoto similarity in ordinary ATen operators: for float64, other devices, torch.func, and
// forward and higher derivatives.
#pragma once

#include "operators.h"

namespace foldnorm::binding {

struct TanimotoTerms {
  Tensor x;
  Tensor y;
  Tensor denominator;  // this and the similarity keep the summed dimensions
  Tensor similarity;

  TanimotoTerms(const Tensor& first, const Tensor& second, std::int64_t dims, double eps)
      : x(first.to(working_dtype(first))), y(second.to(x.scalar_type())) {
    const at::DimVector last = last_dimensions(x, dims);
    const Tensor dot = (x * y).sum(last, true);
    denominator = (x * x).sum(last, true) + (y * y).sum(last, true) - dot + eps;
    similarity = (dot + eps) / denominator;
  }
};

inline Tensor composite_tanimoto(const Tensor& x, const Tensor& y, std::int64_t dims, double eps) {
  return TanimotoTerms(x, y, dims, eps).similarity.squeeze(last_dimensions(x, dims));
}

inline std::pair<Tensor, Tensor> composite_tanimoto_backward(const Tensor& grad, const Tensor& x,
                                                             const Tensor& y, std::int64_t dims,
                                                             double eps) {
  const TanimotoTerms terms(x, y, dims, eps);
  const Tensor scale = grad.reshape_symint(terms.denominator.sym_sizes()) / terms.denominator;
  const Tensor own = -2 * terms.similarity * scale;
  const Tensor other = (1 + terms.similarity) * scale;
  return {own * terms.x + other * terms.y, own * terms.y + other * terms.x};
}

}  // namespace foldnorm::binding
