// The row norms' kernels for rows that are the channels of planes. Tensors are (N, H, W, C) views.
#pragma once

#include "foldnorm/channel_norm.h"
#include "volume.h"

namespace foldnorm::binding {

inline Tensor allocate_planes(const Tensor& like, at::ScalarType dtype) {
  return prepared_for_writing(
      at::empty_permuted_symint(like.sym_sizes(), {0, 3, 1, 2}, like.options().dtype(dtype)));
}

// Otherwise the rows are copied.
inline bool channel_kernels_serve(const Tensor& input) {
  return input.numel() > 0 && input.size(3) <= most_norm_channels(context_for(input));
}

// The problem, and the tensors that it points into.
class ChannelProblem {
 public:
  ChannelProblem(const Tensor& input, const MaybeTensor& weight, bool centered)
      : planes_(with_adjacent_positions(as_image(input))),
        input_(planes_, at::MemoryFormat::Contiguous),
        weight_(weight, 1),
        problem_{centered ? Norm::layer : Norm::rms,
                 input.size(0),
                 static_cast<int>(input.size(3)),
                 positions_of(planes_),
                 input_.volume(),
                 weight_.vector()} {}

  // `rstd` is optional, and the means follow it.
  void forward(const MaybeTensor& bias, double eps, const Tensor& output, float* rstd) const {
    const InputRows shift(bias, 1);
    run_beside(planes_,
               ChannelNormForward{problem_, shift.vector(), static_cast<float>(eps),
                                  output_volume(as_image(output)), means_after(rstd), rstd},
               Direction::forward);
  }

  void backward(const Tensor& grad_output, const float* rstd, const Tensor& grad_input,
                const Tensor& grad_weight, const Tensor& grad_bias) const {
    const InputVolume incoming(as_image(grad_output), at::MemoryFormat::Contiguous);
    run_beside(planes_,
               ChannelNormBackward{problem_, means_after(rstd), rstd, incoming.volume(),
                                   output_volume(as_image(grad_input)), output_vector(grad_weight),
                                   output_vector(grad_bias)},
               Direction::backward);
  }

 private:
  static Tensor as_image(const Tensor& rows) {
    return rows.defined() ? rows.permute({0, 3, 1, 2}) : rows;
  }

  static Tensor with_adjacent_positions(const Tensor& image) {
    return image.stride(image.size(3) > 1 ? 3 : 2) == 1 ? image : image.contiguous();
  }

  template <class Float>
  Float* means_after(Float* rstd) const {
    if (rstd == nullptr || problem_.norm == Norm::rms) return nullptr;
    return rstd + problem_.samples * problem_.positions;
  }

  Tensor planes_;
  InputVolume input_;
  InputRows weight_;
  ChannelNorm problem_;
};

}  // namespace foldnorm::binding
