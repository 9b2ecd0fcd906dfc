#include "common/volume.h"

namespace foldnorm::binding {
namespace {

// If one stride walks through the positions, and they or the channels are adjacent. A dimension of
// size 1 gets a stride of 0, which keeps every alignment.
std::optional<Strides> volume_strides(const Tensor& tensor) {
  std::array<Level, 1> positions;
  if (!merge_dimensions(tensor, 2, tensor.dim(), positions)) return std::nullopt;
  const auto stride = [&](int dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  const Strides strides = {stride(0), stride(1), positions[0].stride};
  if (strides[1] == 1 || strides[2] == 1 || tensor.size(1) == 1 || positions[0].size == 1)
    return strides;
  return std::nullopt;
}

}  // namespace

InputVolume::InputVolume(const Tensor& tensor, at::MemoryFormat format) {
  std::optional<Strides> strides = volume_strides(tensor);
  if (!strides) {
    // What only repeats, like the gradient of a sum, is copied once for each channel.
    copy_ = tensor;
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (dim != 1 && tensor.stride(dim) == 0) copy_ = copy_.narrow(dim, 0, 1);
    }
    copy_ = copy_.contiguous(format).expand(tensor.sizes());
    if (!volume_strides(copy_)) copy_ = copy_.contiguous(format);
    strides = volume_strides(copy_);
  }
  volume_ = {(copy_.defined() ? copy_ : tensor).const_data_ptr(), dtype_of(tensor),
             strides.value()};
}

InputVolume InputVolume::along(const Tensor& other, const Tensor& tensor) {
  const at::MemoryFormat format = memory_format_of(other);
  if (!tensor.is_non_overlapping_and_dense()) return {tensor, format};
  const Tensor ordered = tensor.contiguous(format);
  InputVolume found(ordered, format);
  found.copy_ = ordered;
  return found;
}

Volume output_volume(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.mutable_data_ptr(), dtype_of(tensor), volume_strides(tensor).value()};
}

}  // namespace foldnorm::binding
