// Allocates Tanimoto's results and runs the core. On the meta device it only allocates.
#include <torch/library.h>

#include "foldnorm/tanimoto.h"
#include "tanimoto/arrangement.h"
#include "tanimoto/composite.h"
#include "tanimoto/exact.h"

namespace foldnorm::binding {
namespace {

// One tensor's part of a slab. `member` says which of an axis's strides are its own.
class SlabOperand {
 public:
  SlabOperand(const Tensor& tensor, const Slab& slab, std::int64_t Axis::* member)
      : slab_(slab), member_(member) {
    if (!tensor.defined()) return;
    dtype_ = dtype_of(tensor);
    data_ =
        static_cast<const char*>(tensor.const_data_ptr()) + slab.start.*member * size_of(dtype_);
  }

  [[nodiscard]] ConstRows rows() const {
    if (slab_.outer.size == 1) return {data_, dtype_, slab_.inner.*member_};
    return {data_, dtype_, slab_.inner.*member_, static_cast<std::uint32_t>(slab_.inner.size),
            slab_.outer.*member_};
  }

  [[nodiscard]] ConstVolume volume() const { return {data_, dtype_, strides()}; }

  // Of a new tensor.
  [[nodiscard]] Rows output_rows() const {
    return {const_cast<char*>(data_), dtype_, slab_.folded.size};
  }
  [[nodiscard]] Volume output_volume() const {
    return {const_cast<char*>(data_), dtype_, strides()};
  }

 private:
  [[nodiscard]] Strides strides() const {
    return {slab_.outer.*member_, slab_.folded.*member_, slab_.inner.*member_};
  }

  const Slab& slab_;
  std::int64_t Axis::* member_;
  const char* data_ = nullptr;
  DType dtype_ = DType::float32;
};

// Runs the operator for rows or the one for columns on each slab. run(args, slab) fills in
// all but the sizes and the inputs, and runs it.
template <class ForRows, class ForColumns, class Run>
void run_on_slabs(const Arrangement& arranged, Run run) {
  arranged.for_each_slab([&](const Slab& slab) {
    const SlabOperand x(arranged.x, slab, &Axis::x);
    const SlabOperand y(arranged.y, slab, &Axis::y);
    const auto run_one = [&](auto args) {
      args.sums_apart = arranged.results();
      run(args, slab);
    };
    if (arranged.has_rows()) {
      run_one(ForRows{slab.outer.size * slab.inner.size, slab.folded.size, x.rows(), y.rows()});
    } else {
      run_one(
          ForColumns{slab.outer.size, slab.folded.size, slab.inner.size, x.volume(), y.volume()});
    }
  });
}

void run_forward(const Arrangement& arranged, double eps, const Tensor& similarity,
                 const Tensor& sums) {
  run_on_slabs<TanimotoForward, ColumnTanimotoForward>(arranged, [&](auto& args, const Slab& slab) {
    args.eps = static_cast<float>(eps);
    args.similarity = floats_of(similarity, slab.start.size);
    args.sums = floats_of(sums, slab.start.size);
    run_beside(arranged.x, args, Direction::forward);
  });
}

// Fills the results that are defined. `x` may be float32 beside a 16-bit `y`.
void fold_pair(const Tensor& x, const Tensor& y, at::IntArrayRef dims, double eps,
               const Tensor& similarity, const Tensor& sums) {
  Tensor complete;
  if (x.numel() == 0 || y.numel() == 0) {
    complete = TanimotoSums(x, y, dims).stacked();
  } else {
    Arrangement arranged(x, y, dims);
    if (x.scalar_type() != y.scalar_type() && !arranged.x_repeats_across_columns())
      arranged = Arrangement(x, y.to(x.scalar_type()), dims);
    if (arranged.is_final()) return run_forward(arranged, eps, similarity, sums);
    const Tensor partial = allocate({3, arranged.results()}, x, at::kFloat);
    run_forward(arranged, eps, {}, partial);
    at::DimVector after_first(dims);
    for (std::int64_t& dim : after_first) ++dim;
    complete = arranged.unflatten(partial).sum(after_first);
  }
  if (similarity.defined()) similarity.copy_(TanimotoSums(complete).similarity(eps));
  if (sums.defined()) sums.copy_(complete);
}

// 3, and then the dimensions that are kept.
c10::SymDimVector sums_shape(const Tensor& x, const Tensor& y, at::IntArrayRef dims) {
  c10::SymDimVector shape = {3};
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (std::ranges::find(dims, dim) == dims.end())
      shape.push_back((is_broadcast(x, y, dim) ? y : x).sym_size(dim));
  }
  return shape;
}

// Only the eager expression of `exact` takes float64.
std::pair<Tensor, Tensor> checked_pair(const KernelOperands& checked, const Tensor& x,
                                       const Tensor& y, at::IntArrayRef dims, bool exact) {
  if (!exact || x.scalar_type() != at::kDouble) check_kernel_dtype("x", x.scalar_type());
  std::pair readable = {checked.any("x", x), checked.any("y", y)};
  TORCH_CHECK(y.scalar_type() == x.scalar_type() && y.dim() == x.dim(), "foldnorm: x is ",
              x.scalar_type(), x.sym_sizes(), " and y is ", y.scalar_type(), y.sym_sizes(),
              ", but they must have one dtype and rank");
  check_broadcast(x, y);
  TORCH_CHECK(!dims.empty() && dims.front() >= 0 && dims.back() < x.dim() &&
                  std::ranges::adjacent_find(dims, std::greater_equal()) == dims.end(),
              "foldnorm: dims is ", dims, ", but must be some of x's ", x.dim(),
              " dimensions, in ascending order");
  return readable;
}

Tensors tanimoto_forward(const Tensor& given_x, const Tensor& given_y, at::IntArrayRef dims,
                         std::optional<double> eps, bool save, bool exact) {
  const auto [x, y] = checked_pair({"x", given_x}, given_x, given_y, dims, exact);
  const c10::SymDimVector shape = sums_shape(x, y, dims);
  const Tensor similarity =
      eps ? allocate(c10::SymIntArrayRef(shape).slice(1), x, working_dtype(x)) : Tensor();
  const Tensor sums = save ? allocate(shape, x, working_dtype(x)) : Tensor();
  if (!x.is_meta())
    (exact ? exact_tanimoto : fold_pair)(x, y, dims, eps.value_or(0), similarity, sums);
  return defined_among({similarity, sums});
}

// Something that has a value for each result, after `leading` dimensions, in the kernel's order.
Tensor in_kernel_order(const Arrangement& arranged, const Tensor& values, std::int64_t leading,
                       at::IntArrayRef dims) {
  at::DimVector sizes(values.sizes().slice(0, leading));
  sizes.push_back(arranged.results());
  if (arranged.is_final()) {
    const Tensor flat = values.sizes().equals(sizes) ? values : values.reshape(sizes);
    return leading == 0 ? flat : flat.contiguous();
  }
  Tensor flat = at::empty(sizes, values.options());
  at::DimVector shifted(dims);
  for (std::int64_t& dim : shifted) dim += leading;
  arranged.unflatten(flat).copy_(with_summed_dimensions(values, shifted));
  return flat;
}

// Fills the gradients that are defined, which have the whole broadcast shape, or else `grad_query`.
void differentiate_pair(const Tensor& grad, const Arrangement& arranged, const MaybeTensor& sums,
                        at::IntArrayRef dims, double eps, const Tensor& grad_x,
                        const Tensor& grad_y, const Tensor& grad_query = {}) {
  const auto writable = [&](const Tensor& gradient) {
    return !gradient.defined() || arranged.is_dense_in_order(gradient)
               ? gradient
               : arranged.empty_in_order(gradient);
  };
  const Tensor for_x = writable(grad_x);
  const Tensor for_y = writable(grad_y);
  const Tensor triples = in_kernel_order(arranged, present(sums) ? *sums : grad, 1, dims);
  const Tensor singles = present(sums) ? in_kernel_order(arranged, grad, 0, dims) : Tensor();
  run_on_slabs<TanimotoBackward, ColumnTanimotoBackward>(
      arranged, [&]<class Args>(Args& args, const Slab& slab) {
        args.eps = static_cast<float>(eps);
        (present(sums) ? args.sums : args.grad_sums) =
            triples.const_data_ptr<float>() + slab.start.size;
        if (present(sums)) {
          args.grad_similarity_stride = singles.stride(0);
          args.grad_similarity =
              singles.const_data_ptr<float>() + slab.start.size * singles.stride(0);
        }
        const auto output = [&](const Tensor& gradient) {
          const SlabOperand operand(gradient, slab, &Axis::dense);
          if constexpr (std::is_same_v<Args, TanimotoBackward>) {
            return operand.output_rows();
          } else {
            return operand.output_volume();
          }
        };
        args.grad_x = output(for_x);
        args.grad_y = output(for_y);
        if constexpr (std::is_same_v<Args, TanimotoBackward>) {
          if (grad_query.defined()) {
            return run_beside(arranged.x, QueryTanimotoBackward{args, output_vector(grad_query)},
                              Direction::backward);
          }
        } else {
          args.sums_are_own = arranged.is_final();
        }
        run_beside(arranged.x, args, Direction::backward);
      });
  if (!for_x.is_same(grad_x)) grad_x.copy_(for_x);
  if (!for_y.is_same(grad_y)) grad_y.copy_(for_y);
}

// The gradient of a tensor that is broadcast. Its sum of of_other * other is a Σxy in turn, so
// nothing of the broadcast shape is stored.
Tensor summed_gradient(const Tensor& own, const Tensor& other, const Tensor& of_own,
                       const Tensor& of_other) {
  at::DimVector repeated;
  double repeats_of_slope = 1;
  for (std::int64_t dim = 0; dim < own.dim(); ++dim) {
    if (!is_broadcast(own, other, dim)) continue;
    repeated.push_back(dim);
    if (of_own.size(dim) == 1) repeats_of_slope *= static_cast<double>(other.size(dim));
  }
  const Tensor sums = allocate(sums_shape(of_other, other, repeated), own, at::kFloat);
  fold_pair(of_other, other, repeated, 0, {}, sums);
  return at::addcmul(with_summed_dimensions(sums[0], repeated), own, of_own.sum(repeated, true),
                     repeats_of_slope);
}

Tensors tanimoto_backward(const Tensor& given_grad, const Tensor& given_x, const Tensor& given_y,
                          const MaybeTensor& given_sums, at::IntArrayRef dims, double eps,
                          bool for_x, bool for_y) {
  const KernelOperands checked("x", given_x);
  const auto [x, y] = checked_pair(checked, given_x, given_y, dims, false);
  const c10::SymDimVector shape = sums_shape(x, y, dims);
  const MaybeTensor sums = checked.float32("sums", given_sums, shape);
  const Tensor grad =
      checked.float32("grad", given_grad, c10::SymIntArrayRef(shape).slice(sums ? 1 : 0));

  const Tensor grad_x = for_x ? prepared_for_writing(at::empty_like(x)) : Tensor();
  const Tensor grad_y = for_y ? prepared_for_writing(at::empty_like(y)) : Tensor();
  Tensors gradients = defined_among({grad_x, grad_y});
  if (x.is_meta()) return gradients;
  if (x.numel() == 0 || y.numel() == 0) {
    for (const Tensor& gradient : gradients) gradient.zero_();
    return gradients;
  }

  const bool sums_x = for_x && is_broadcast(x, y);
  const bool sums_y = for_y && is_broadcast(y, x);
  const Arrangement arranged(x, y, dims);
  if (sums_x && x.is_cuda() && x.is_contiguous() && arranged.x.is_same(x) && !is_broadcast(y, x) &&
      arranged.x_is_one_query() && x.numel() * arranged.results() == y.numel()) {
    differentiate_pair(grad, arranged, sums, dims, eps, {}, grad_y, grad_x);
    return gradients;
  }
  if (sums_x || sums_y) {
    const TanimotoSlopes slopes = present(sums)
                                      ? TanimotoSlopes(grad, TanimotoSums(*sums), dims, eps)
                                      : TanimotoSlopes(grad, dims);
    if (sums_x) grad_x.copy_(summed_gradient(x, y, slopes.of_x, slopes.of_other));
    if (sums_y) grad_y.copy_(summed_gradient(y, x, slopes.of_y, slopes.of_other));
  }
  if (for_x != sums_x || for_y != sums_y) {
    differentiate_pair(grad, arranged, sums, dims, eps, sums_x ? Tensor() : grad_x,
                       sums_y ? Tensor() : grad_y);
  }
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_tanimoto_forward", tanimoto_forward);
  library.impl("_tanimoto_backward", tanimoto_backward);
}

}  // namespace foldnorm::binding
