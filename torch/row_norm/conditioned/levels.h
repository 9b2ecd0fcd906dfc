// Hands broadcast tensors to the core, which counts their rows by three indices.
#pragma once

#include "row_norm/conditioned/shapes.h"

namespace foldnorm::binding {

using TensorRefs = c10::SmallVector<Tensor*, 12>;

// Dense, with its leading dimensions in that order.
inline Tensor allocate_in_order(c10::SymIntArrayRef sizes, at::IntArrayRef order,
                                const Tensor& beside, at::ScalarType dtype) {
  if (std::ranges::is_sorted(order)) return allocate(sizes, beside, dtype);
  c10::SymDimVector ordered(sizes.begin(), sizes.end());
  at::DimVector back(sizes.size(), std::ssize(order));
  for (std::int64_t place = 0; place < std::ssize(order); ++place) {
    ordered[place] = sizes[order[place]];
    back[order[place]] = place;
  }
  return allocate(ordered, beside, dtype).permute(back);
}

// The input's sizes along `dims` and 1 along the others, with rows of that width.
inline c10::SymDimVector shape_along(LeadingDims dims, const Tensor& input,
                                     const c10::SymInt& width) {
  c10::SymDimVector sizes(input.dim(), width);
  for (std::int64_t dim = 0; dim + 1 < input.dim(); ++dim)
    sizes[dim] = (dims >> dim & 1) != 0 ? input.sym_size(dim) : 1;
  return sizes;
}

// The tensors of a call. One that is undefined is passed over.
struct RowTensors {
  TensorRefs of_rows;      // that are read
  TensorRefs of_sets;      // that are read, and the same for a set's rows
  TensorRefs results;      // dense, in the order of the rows
  TensorRefs set_results;  // that are summed over each set, and not over several
};

// Runs of the leading dimensions that one stride of each tensor walks through.
class RowLevels {
 public:
  // It replaces what is read with copies if the core could not address it.
  RowLevels(const Tensor& input, at::IntArrayRef order, const SetsOfRows& sets,
            const RowTensors& tensors)
      : rank_(input.dim()) {
    for (const TensorRefs* some : {&tensors.of_rows, &tensors.of_sets}) {
      for (Tensor* each : *some) {
        if (each->defined() && each->size(-1) > 1 && each->stride(-1) != 1)
          *each = each->contiguous();
      }
    }
    if (arrange(input, order, tensors)) return;
    const auto copy = [&](const TensorRefs& some, LeadingDims dims) {
      for (Tensor* each : some) {
        if (!each->defined()) continue;
        *each = allocate_in_order(shape_along(dims, input, each->size(-1)), order, input,
                                  each->scalar_type())
                    .copy_(*each);
      }
    };
    copy(tensors.of_rows, sets.all);
    copy(tensors.of_sets, sets.dims);
    TORCH_CHECK(arrange(input, order, tensors),
                "foldnorm: the kernels need the dimensions of the sides to be adjacent");
  }

  [[nodiscard]] std::array<std::int64_t, 3> rows() const {
    return {levels_[0].size, levels_[1].size, levels_[2].size};
  }

  [[nodiscard]] ConstVolume read(const Tensor& tensor) const {
    if (!tensor.defined()) return {};
    return {tensor.const_data_ptr(), dtype_of(tensor), strides_of(tensor)};
  }

  [[nodiscard]] Volume written(const Tensor& tensor) const {
    if (!tensor.defined()) return {};
    return {tensor.mutable_data_ptr(), dtype_of(tensor), strides_of(tensor)};
  }

 private:
  struct Run {
    std::int64_t size = 1;
    std::int64_t dim = -1;  // its innermost
  };

  [[nodiscard]] std::int64_t stride_along(const Tensor& tensor, std::int64_t dim) const {
    const std::int64_t own = dim - (rank_ - tensor.dim());
    return own < 0 || tensor.size(own) == 1 ? 0 : tensor.stride(own);
  }

  [[nodiscard]] Strides strides_of(const Tensor& tensor) const {
    return {stride_along(tensor, levels_[0].dim), stride_along(tensor, levels_[1].dim),
            stride_along(tensor, levels_[2].dim)};
  }

  template <class Holds>
  static bool any_of(const TensorRefs& some, Holds holds) {
    return std::ranges::any_of(some, [&](Tensor* each) { return each->defined() && holds(*each); });
  }

  bool arrange(const Tensor& input, at::IntArrayRef order, const RowTensors& tensors) {
    c10::SmallVector<Run, 4> runs;
    for (const std::int64_t dim : order) {
      const std::int64_t size = input.size(dim);
      if (size == 1) continue;
      const auto breaks = [&](const Tensor& each) {
        return stride_along(each, runs.back().dim) != size * stride_along(each, dim);
      };
      if (runs.empty() || any_of(tensors.of_rows, breaks) || any_of(tensors.of_sets, breaks) ||
          any_of(tensors.results, breaks) || any_of(tensors.set_results, breaks))
        runs.emplace_back();
      runs.back() = {runs.back().size * size, dim};
    }
    const auto counts_sets = [&](const Run& run) {
      const auto varies = [&](const Tensor& each) { return stride_along(each, run.dim) != 0; };
      return any_of(tensors.of_sets, varies) || any_of(tensors.set_results, varies);
    };
    auto* of_sets = std::ranges::find_if(runs, counts_sets);
    // Rows that need all three indices are taken as sets of the first.
    if (of_sets == runs.end() && runs.size() == 3 &&
        !any_of(tensors.set_results, [](const Tensor&) { return true; }))
      of_sets = runs.begin();
    levels_ = {};
    if (of_sets != runs.end()) {
      levels_[0] = *of_sets;
      runs.erase(of_sets);
    }
    if (runs.size() > 2 || std::ranges::any_of(runs, counts_sets)) return false;
    std::copy_backward(runs.begin(), runs.end(), levels_.end());
    return true;
  }

  std::int64_t rank_;
  std::array<Run, 3> levels_;
};

}  // namespace foldnorm::binding
