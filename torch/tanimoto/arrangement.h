// Finds, for two tensors that broadcast and some summed dimensions, the few strides that a kernel
// takes. One run of summed dimensions is *folded*. The kernel gives a result for each index of all
// the others, in the order of memory.
#pragma once

#include "common/core.h"

namespace foldnorm::binding {

// Dimensions that one stride walks through in x, in y, and in a dense tensor of the same order.
struct Axis {
  std::int64_t size = 1;
  std::int64_t x = 0;
  std::int64_t y = 0;
  std::int64_t dense = 0;
};

// What one kernel call covers. Its results are ordered by `outer`, then by `inner`.
struct Slab {
  Axis outer;
  Axis inner;
  Axis folded;
  Axis start;  // offsets in elements; `size` is the index of the first result
};

class Arrangement {
 public:
  // The tensors have one rank and are not empty. One that no kernel reads well is copied, at its
  // own size.
  Arrangement(const Tensor& first, const Tensor& second, at::IntArrayRef summed);

  // Whether each result sums adjacent elements of both tensors.
  [[nodiscard]] bool has_rows() const { return has_rows_; }
  [[nodiscard]] bool x_repeats_across_columns() const {
    return !has_rows_ && others_.back().x == 0;
  }
  // Whether one row of x meets all rows of y, which one stride walks through.
  [[nodiscard]] bool x_is_one_query() const {
    return has_rows_ && is_final_ && others_.back().size == results_ && others_.back().x == 0;
  }
  // Whether the kernel's results are complete, and in the order of the dimensions that are kept.
  [[nodiscard]] bool is_final() const { return is_final_; }
  [[nodiscard]] std::int64_t results() const { return results_; }

  // A view, with the tensors' rank, of the kernel's results. They are the last dimension of `flat`.
  [[nodiscard]] Tensor unflatten(const Tensor& flat) const;

  [[nodiscard]] bool is_dense_in_order(const Tensor& tensor) const;
  [[nodiscard]] Tensor empty_in_order(const Tensor& like) const;

  // More than one slab is needed only by unusual patterns of broadcasting.
  template <class Body>
  void for_each_slab(Body body) const {
    const std::size_t looped = others_.size() - 2;
    const Axis& outer = others_[looped];
    const Axis& inner = others_.back();
    for (std::int64_t first = 0; first < results_; first += outer.size * inner.size) {
      Axis start = {first};
      std::int64_t rest = first / (outer.size * inner.size);
      for (std::size_t i = looped; i-- > 0; rest /= others_[i].size) {
        const std::int64_t index = rest % others_[i].size;
        start.x += index * others_[i].x;
        start.y += index * others_[i].y;
        start.dense += index * others_[i].dense;
      }
      body(Slab{outer, inner, folded_, start});
    }
  }

  Tensor x;
  Tensor y;
  at::DimVector shape;

 private:
  void sort_dimensions();
  void find_axes(at::IntArrayRef summed);
  [[nodiscard]] bool reads_well() const;

  at::DimVector order_;           // outermost first, without those of size 1
  at::DimVector result_strides_;  // by dimension; 0 for a folded one
  Axis folded_;
  c10::SmallVector<Axis, 4> others_;  // at least two
  std::int64_t results_ = 1;
  bool has_rows_ = false;
  bool is_final_ = false;
};

}  // namespace foldnorm::binding
