// Tanimoto similarity in ordinary ATen operators: for float64, other devices, torch.func, and
// forward and higher derivatives. The tensors have one rank and dtype, and broadcast.
#pragma once

#include "tanimoto/operators.h"

namespace foldnorm::binding {

inline bool is_broadcast(const Tensor& tensor, const Tensor& other, std::int64_t dim) {
  return is_surely(tensor.sym_size(dim), 1) && !is_surely(other.sym_size(dim), 1);
}

inline bool is_broadcast(const Tensor& tensor, const Tensor& other) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (is_broadcast(tensor, other, dim)) return true;
  }
  return false;
}

inline void check_broadcast(const Tensor& x, const Tensor& y) {
  for (std::int64_t dim = -std::min(x.dim(), y.dim()); dim < 0; ++dim) {
    TORCH_CHECK(sizes_broadcast(x.sym_size(dim), y.sym_size(dim)), "foldnorm: x has shape ",
                x.sym_sizes(), " and y has shape ", y.sym_sizes(),
                ", but they must broadcast together");
  }
}

inline Tensor with_summed_dimensions(Tensor result, at::IntArrayRef dims) {
  for (const std::int64_t dim : dims) result = result.unsqueeze(dim);
  return result;
}

// With eager_similarity(), this is the expression whose bits `exact` promises.
struct TanimotoSums {
  Tensor xy;
  Tensor xx;  // these two broadcast to the first
  Tensor yy;

  explicit TanimotoSums(const Tensor& stacked) : xy(stacked[0]), xx(stacked[1]), yy(stacked[2]) {}

  TanimotoSums(const Tensor& first, const Tensor& second, at::IntArrayRef dims) {
    const Tensor x = converted(first, working_dtype(first));
    const Tensor y = converted(second, working_dtype(first));
    const auto sum_of_squares = [&](const Tensor& own, const Tensor& other) {
      c10::SymDimVector sizes(own.dim(), -1);
      for (const std::int64_t dim : dims) {
        if (is_broadcast(own, other, dim)) sizes[dim] = other.sym_size(dim);
      }
      return (own * own).expand_symint(sizes).sum(dims);
    };
    xy = (x * y).sum(dims);
    xx = sum_of_squares(x, y);
    yy = sum_of_squares(y, x);
  }

  [[nodiscard]] Tensor denominator(double eps) const { return xx + yy - xy + eps; }
  [[nodiscard]] Tensor eager_similarity(double eps) const { return (xy + eps) / denominator(eps); }
  [[nodiscard]] Tensor similarity(double eps) const {
    return (xy + eps) / nan_if_overflowed(denominator(eps));
  }
  [[nodiscard]] Tensor stacked() const {
    return at::stack({xy, xx.expand_as(xy), yy.expand_as(xy)});
  }
};

// The gradient by x is of_x * x + of_other * y, and likewise for y. All have the tensors' rank.
struct TanimotoSlopes {
  Tensor of_x;
  Tensor of_y;
  Tensor of_other;

  TanimotoSlopes(const Tensor& grad_sums, at::IntArrayRef dims)
      : of_x(with_summed_dimensions(2 * grad_sums[1], dims)),
        of_y(with_summed_dimensions(2 * grad_sums[2], dims)),
        of_other(with_summed_dimensions(grad_sums[0], dims)) {}

  TanimotoSlopes(const Tensor& grad, const TanimotoSums& sums, at::IntArrayRef dims, double eps) {
    const Tensor denominator = nan_if_overflowed(sums.denominator(eps));
    const Tensor scale = grad / denominator;
    const Tensor scaled_similarity = (sums.xy + eps) / denominator * scale;
    of_x = of_y = with_summed_dimensions(-2 * scaled_similarity, dims);
    of_other = with_summed_dimensions(scale + scaled_similarity, dims);
  }
};

}  // namespace foldnorm::binding
