#include "tanimoto/arrangement.h"

#include <limits>
#include <ranges>

namespace foldnorm::binding {
namespace {

// Rows this long are folded even if another run is longer: their results are few, and the kernels
// for rows are the quickest.
constexpr std::int64_t kLongRow = 1024;

std::int64_t stride_or_zero(const Tensor& tensor, std::int64_t dim) {
  return tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
}

// Joins `outer` to the axis inside it, if one stride walks through both.
bool join(Axis& inside, const Axis& outer) {
  if (outer.x != inside.size * inside.x || outer.y != inside.size * inside.y ||
      outer.dense != inside.size * inside.dense) {
    return false;
  }
  inside.size *= outer.size;
  return true;
}

}  // namespace

Arrangement::Arrangement(const Tensor& first, const Tensor& second, at::IntArrayRef summed)
    : x(first), y(second), shape(first.sizes()) {
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) shape[dim] = std::max(shape[dim], y.size(dim));
  sort_dimensions();
  find_axes(summed);
  if (reads_well()) return;
  for (Tensor* tensor : {&x, &y}) {
    Tensor own = *tensor;
    for (const std::int64_t dim : order_) {
      if (own.stride(dim) == 0) own = own.narrow(dim, 0, 1);
    }
    if (!is_dense_in_order(own)) *tensor = empty_in_order(own).copy_(own);
  }
  find_axes(summed);
}

// By the strides of the larger tensor, then of the other. What neither decides keeps its place.
void Arrangement::sort_dimensions() {
  const auto tensors = x.numel() >= y.numel() ? std::array{&x, &y} : std::array{&y, &x};
  const auto compare = [&](std::int64_t a, std::int64_t b) {
    for (const Tensor* tensor : tensors) {
      const std::int64_t of_a = stride_or_zero(*tensor, a);
      const std::int64_t of_b = stride_or_zero(*tensor, b);
      if (of_a != 0 && of_b != 0 && of_a != of_b) return of_a <=> of_b;
    }
    return std::strong_ordering::equal;
  };
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (shape[dim] == 1) continue;
    std::size_t place = order_.size();
    for (std::size_t i = order_.size(); i-- > 0;) {
      const auto ordering = compare(dim, order_[i]);
      if (std::is_lt(ordering)) break;
      if (std::is_gt(ordering)) place = i;
    }
    order_.insert(order_.begin() + place, dim);
  }
}

void Arrangement::find_axes(at::IntArrayRef summed) {
  struct Run {
    Axis axis;
    bool is_summed;
    std::size_t begin;  // in order_
    std::size_t end;
  };
  c10::SmallVector<Run, 5> runs;  // innermost first
  std::int64_t dense = 1;
  for (std::size_t i = order_.size(); i-- > 0;) {
    const std::int64_t dim = order_[i];
    const Axis axis = {shape[dim], stride_or_zero(x, dim), stride_or_zero(y, dim),
                       std::exchange(dense, dense * shape[dim])};
    const bool is_summed = std::ranges::find(summed, dim) != summed.end();
    if (!runs.empty() && runs.back().is_summed == is_summed && join(runs.back().axis, axis)) {
      runs.back().begin = i;
    } else {
      runs.push_back({axis, is_summed, i, i + 1});
    }
  }

  const Run* fold = nullptr;
  for (const Run& run : runs) {
    if (run.is_summed && (fold == nullptr || run.axis.size > fold->axis.size)) fold = &run;
    if (fold == runs.begin() && fold->axis.size >= kLongRow) break;
  }
  folded_ = fold != nullptr ? fold->axis : Axis{};

  others_.clear();
  result_strides_.assign(shape.size(), 0);
  results_ = 1;
  is_final_ = true;
  std::int64_t inner_dim = x.dim();
  for (const Run& run : runs) {
    if (&run == fold) continue;
    if (others_.empty() || !join(others_.back(), run.axis)) others_.push_back(run.axis);
    for (std::size_t i = run.end; i-- > run.begin;) {
      const std::int64_t dim = order_[i];
      result_strides_[dim] = std::exchange(results_, results_ * shape[dim]);
      is_final_ = is_final_ && !run.is_summed && dim < std::exchange(inner_dim, dim);
    }
  }
  while (others_.size() < 2) others_.emplace_back();
  std::reverse(others_.begin(), others_.end());
  const Axis& outer = others_[others_.size() - 2];
  has_rows_ = folded_.x == 1 && folded_.y == 1 && folded_.dense == 1 &&
              (outer.size == 1 ||
               outer.size * others_.back().size <= std::numeric_limits<std::int32_t>::max());
}

bool Arrangement::reads_well() const {
  const Axis& innermost = folded_.dense == 1 ? folded_ : others_.back();
  return others_.size() == 2 && innermost.x <= 1 && innermost.y <= 1;
}

Tensor Arrangement::unflatten(const Tensor& flat) const {
  at::DimVector sizes(flat.sizes().slice(0, flat.dim() - 1));
  at::DimVector strides(flat.strides().slice(0, flat.dim() - 1));
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    sizes.push_back(result_strides_[dim] == 0 ? 1 : shape[dim]);
    strides.push_back(result_strides_[dim]);
  }
  return flat.as_strided(sizes, strides);
}

bool Arrangement::is_dense_in_order(const Tensor& tensor) const {
  std::int64_t stride = 1;
  for (const std::int64_t dim : order_ | std::views::reverse) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != stride) return false;
    stride *= tensor.size(dim);
  }
  return true;
}

Tensor Arrangement::empty_in_order(const Tensor& like) const {
  at::DimVector strides(like.dim(), 1);
  std::int64_t stride = 1;
  for (const std::int64_t dim : order_ | std::views::reverse)
    strides[dim] = std::exchange(stride, stride * like.size(dim));
  return at::empty_strided(like.sizes(), strides, like.options());
}

}  // namespace foldnorm::binding
