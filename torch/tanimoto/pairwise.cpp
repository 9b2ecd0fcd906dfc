// Tanimoto similarity between all pairs of rows: PyTorch's matrix product, and one pass over it.
#include <torch/library.h>

#include "common/saved_tensors.h"
#include "foldnorm/tanimoto.h"
#include "tanimoto/operators.h"

namespace foldnorm::binding {
namespace {

// Autocast would round a product to 16 bits.
struct WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

c10::SymIntArrayRef batch_sizes(const Tensor& tensor) {
  return tensor.sym_sizes().slice(0, tensor.dim() - 2);
}

void check_pairwise(const Tensor& x, const Tensor& y) {
  check_real("x", x);
  check_real("y", y);
  check_same_device("y", y, "x", x);
  bool fits = x.dim() >= 2 && y.dim() >= 2 && same_size(x.sym_size(-1), y.sym_size(-1));
  for (std::int64_t dim = -std::min(x.dim(), y.dim()); fits && dim < -2; ++dim)
    fits = sizes_broadcast(x.sym_size(dim), y.sym_size(dim));
  TORCH_CHECK(fits, "foldnorm: x has shape ", x.sym_sizes(), " and y has shape ", y.sym_sizes(),
              ", but they must be (..., n, d) and (..., m, d), and broadcast before those");
}

// Σx² + Σy² for each pair, of tensors in their working dtype.
Tensor pairs_of_squares(const Tensor& x, const Tensor& y) {
  return (x * x).sum(-1).unsqueeze(-1) + (y * y).sum(-1).unsqueeze(-2);
}

// Whether PyTorch multiplies these 16-bit rows as they are, into float32.
bool has_wide_products(const Tensor& rows) {
  if (!rows.is_cuda() || rows.size(-1) == 0) return false;
  if (rows.scalar_type() == at::kHalf) return !at::globalContext().allowFP16AccumulationCuBLAS();
  return rows.scalar_type() == at::kBFloat16 &&
         has_bfloat16_mma(*WatchedContext(rows, Direction::forward));
}

// In float32.
Tensor products_of_rows(const Tensor& x, const Tensor& y, at::IntArrayRef batch) {
  const WithoutAutocast plain;
  if (!has_wide_products(x))
    return at::matmul(x.to(at::kFloat), y.to(at::kFloat).mT()).contiguous();
  const auto batched = [&](const Tensor& rows) {
    at::DimVector sizes(batch);
    sizes.append({rows.size(-2), rows.size(-1)});
    return rows.expand(sizes).reshape({-1, rows.size(-2), rows.size(-1)});
  };
  at::DimVector sizes(batch);
  sizes.append({x.size(-2), y.size(-2)});
  return at::bmm(batched(x), batched(y).mT(), at::kFloat).view(sizes);
}

Tensor squares_of_rows(const Tensor& rows, at::IntArrayRef batch) {
  static const auto sums = find_operator<TanimotoForwardOp>("foldnorm::_tanimoto_forward");
  at::DimVector sizes(batch);
  sizes.push_back(rows.size(-2));
  return sums.call(rows, rows, rows.dim() - 1, std::nullopt, true, false)[0][0]
      .expand(sizes)
      .contiguous();
}

Tensor pairwise_kernels(const Tensor& given_x, const Tensor& given_y, double eps) {
  const KernelOperands checked("x", given_x);
  const Tensor x = checked.floating("x", given_x);
  const Tensor y = checked.floating("y", given_y);
  check_pairwise(x, y);
  TORCH_CHECK(y.scalar_type() == x.scalar_type(), "foldnorm: x is ", x.scalar_type(), " and y is ",
              y.scalar_type(), ", but they must have one dtype");
  c10::SymDimVector shape(std::max(x.dim(), y.dim()) - 2, 1);
  for (const c10::SymIntArrayRef sizes : {batch_sizes(x), batch_sizes(y)}) {
    auto* place = shape.end() - sizes.size();
    for (const c10::SymInt& size : sizes) {
      if (!is_surely(size, 1)) *place = size;
      ++place;
    }
  }
  shape.append({x.sym_size(-2), y.sym_size(-2)});
  if (x.is_meta() || c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(shape)) == 0)
    return allocate(shape, x, at::kFloat);
  const at::IntArrayRef batch = C10_AS_INTARRAYREF_SLOW(shape).slice(0, shape.size() - 2);
  const Tensor x_squares = squares_of_rows(x, batch);
  const Tensor y_squares = y.is_same(x) ? x_squares : squares_of_rows(y, batch);
  const Tensor products = products_of_rows(x, y, batch);
  run_beside(x,
             PairwiseTanimoto{.batches = c10::multiply_integers(batch),
                              .rows = x.size(-2),
                              .columns = y.size(-2),
                              .x_squares = x_squares.const_data_ptr<float>(),
                              .y_squares = y_squares.const_data_ptr<float>(),
                              .eps = static_cast<float>(eps),
                              .products = floats_of(products)},
             Direction::forward);
  return products;
}

Tensor pairwise_below_autograd(const Tensor& x, const Tensor& y, double eps) {
  static const auto forward = find_operator<PairwiseOp>("foldnorm::_pairwise_tanimoto");
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward.call(x, y, eps);
}

Tensor pairwise_tanimoto(const Tensor& first, const MaybeTensor& second, double eps);

// The backward pass is matrix products too, so it is ordinary operators and has derivatives itself.
struct FusedPairwise : torch::autograd::Function<FusedPairwise> {
  static constexpr bool is_traceable = true;  // by compiled autograd

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& y,
                        double eps) {
    Tensor similarity = pairwise_below_autograd(x, y, eps);
    context->save_for_backward({x, y});
    save_eps(*context, eps);
    context->saved_data["same"] = x.is_same(y);
    return similarity;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const WithoutAutocast plain;
    const Tensors saved = saved_tensors(*context, grads, {"x", "y"});
    const Tensor x = converted(saved[0], at::kFloat);
    const Tensor y = converted(saved[1], at::kFloat);
    const double eps = saved_eps(*context);
    // Anew, so that the caller may change the result, as when it fills the diagonal.
    const Tensor similarity = converted(pairwise_tanimoto(saved[0], saved[1], eps), at::kFloat);
    // The denominator times (1 + similarity) is Σx² + Σy² + 2 eps.
    const Tensor one_more = similarity + 1;
    const Tensor scale = grads[0] * one_more / (pairs_of_squares(x, y) + 2 * eps);
    const Tensor of_other = scale * one_more;
    const Tensor of_own = scale * similarity;
    Tensors found(3);
    if (context->needs_input_grad(0))
      found[0] = at::matmul(of_other, y) - 2 * of_own.sum(-1).unsqueeze(-1) * x;
    if (context->needs_input_grad(1))
      found[1] = at::matmul(of_other.transpose(-1, -2), x) - 2 * of_own.sum(-2).unsqueeze(-1) * y;
    // Added before they are rounded to 16 bits.
    if (context->saved_data["same"].toBool()) return {found[0] + found[1], {}, {}};
    return found;
  }
};

Tensor pairwise_with_autograd(const Tensor& x, const Tensor& y, double eps) {
  return records_gradients(x, y) ? FusedPairwise::apply(x, y, eps)
                                 : pairwise_below_autograd(x, y, eps);
}

Tensor pairwise_tanimoto(const Tensor& first, const MaybeTensor& second, double eps) {
  const Tensor& other = present(second) ? *second : first;
  check_pairwise(first, other);
  const at::ScalarType dtype = common_dtype(first, other);
  Tensor x = converted(first, dtype);
  Tensor y = present(second) ? converted(other, dtype) : x;
  static const auto forward = find_operator<PairwiseOp>("foldnorm::_pairwise_tanimoto");
  if (kernels_serve(x, y)) return forward.call(x, y, eps);

  const WithoutAutocast plain;
  x = converted(x, working_dtype(x));
  y = converted(y, working_dtype(x));
  const Tensor products = at::matmul(x, y.transpose(-1, -2));
  return (products + eps) / nan_if_overflowed(pairs_of_squares(x, y) - products + eps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(foldnorm, library) {
  implement_composite(library, "pairwise_tanimoto", pairwise_tanimoto);
}
TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_pairwise_tanimoto", pairwise_kernels);
}
TORCH_LIBRARY_IMPL(foldnorm, Autograd, library) {
  library.impl("_pairwise_tanimoto", pairwise_with_autograd);
}

}  // namespace foldnorm::binding
