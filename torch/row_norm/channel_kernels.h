// The row norms' kernels for rows that are the channels of planes.
#pragma once

#include "common/volume.h"
#include "foldnorm/channel_norm.h"

namespace foldnorm::binding {

// Whether a dense (N, C, ...) tensor of this one's format has no adjacent channels.
inline bool is_planes(const Tensor& image) {
  return memory_format_of(image) == at::MemoryFormat::Contiguous && image.size(1) != 1 &&
         positions_of(image) != 1;
}

// Otherwise the channels are taken as rows, after a copy if they are planes.
inline bool channel_kernels_serve(const Tensor& image, const RowEpilogue& epilogue,
                                  Direction direction) {
  return is_planes(image) && image.numel() > 0 &&
         image.size(1) <= most_norm_channels(*WatchedContext(image, direction), epilogue);
}

// The problem, and the tensors that it points into.
class ChannelProblem {
 public:
  ChannelProblem(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                 bool centered, const RowEpilogue& epilogue)
      : planes_(with_adjacent_positions(input)),
        input_(planes_, at::MemoryFormat::Contiguous),
        weight_(weight, 1),
        bias_(bias, 1),
        problem_{centered ? Norm::layer : Norm::rms,
                 input.size(0),
                 static_cast<int>(input.size(1)),
                 positions_of(planes_),
                 input_.volume(),
                 weight_.vector(),
                 epilogue} {}

  // `rstd` is optional, and the means follow it.
  void forward(double eps, const Tensor& output, float* rstd) const {
    run_beside(planes_,
               ChannelNormForward{problem_, bias_.vector(), static_cast<float>(eps),
                                  output_volume(output), means_after(rstd), rstd},
               Direction::forward);
  }

  void backward(const Tensor& grad_output, const float* rstd, const Tensor& grad_input,
                const Tensor& grad_weight, const Tensor& grad_bias) const {
    const InputVolume incoming(grad_output, at::MemoryFormat::Contiguous);
    run_beside(planes_,
               ChannelNormBackward{problem_, means_after(rstd), rstd, incoming.volume(),
                                   output_volume(grad_input), output_vector(grad_weight),
                                   output_vector(grad_bias), bias_.vector()},
               Direction::backward);
  }

 private:
  static Tensor with_adjacent_positions(const Tensor& image) {
    std::int64_t last = image.dim() - 1;
    while (image.size(last) == 1) --last;
    return image.stride(last) == 1 ? image : image.contiguous();
  }

  template <class Float>
  Float* means_after(Float* rstd) const {
    if (rstd == nullptr || problem_.norm == Norm::rms) return nullptr;
    return rstd + problem_.samples * problem_.positions;
  }

  Tensor planes_;
  InputVolume input_;
  InputRows weight_;
  InputRows bias_;
  ChannelNorm problem_;
};

}  // namespace foldnorm::binding
