// Turns the choices of an image norm's plan into a complete, checked launch. No tuning lives here.
#pragma once

#include "image_norm/plan/plan.h"

namespace foldnorm::plan {

inline constexpr int kLineBytes = 128;  // of a cache line

// What a pass over the images reads and writes.
struct ImageTraffic {
  const ImageNorm& problem;
  ConstVolume incoming;   // absent in a forward pass
  ConstVolume result;     // may be absent
  ConstVolume kept = {};  // a residual, or backward what was kept of it

  [[nodiscard]] bool is_backward() const { return incoming.data != nullptr; }
  [[nodiscard]] bool is_planar() const { return foldnorm::is_planar(problem); }
  [[nodiscard]] int group_channels() const { return problem.channels / problem.groups; }
  [[nodiscard]] std::int64_t elements() const {
    return problem.samples * problem.channels * problem.positions;
  }
  [[nodiscard]] int loaded_bytes() const {  // for each element
    return size_of(problem.input.dtype) + (is_backward() ? size_of(incoming.dtype) : 0);
  }
  // The grain for layers of that many channels, as an index into kGrains.
  [[nodiscard]] int grain(int channels) const;
  // Whether all operands have one dtype and the same strides, which are not huge.
  [[nodiscard]] bool is_uniform() const;
};

struct ImageCut {
  Step step;
  int grain;
  int channels;
  int walkers;
  int tile_positions;
  int piece_tiles;
  int stages;
  int turns = 1;
  bool holds = false;
  bool streams = false;
};

// Its shared memory and its cluster may still be too large for the card.
ImagePass image_pass(const ImageTraffic& traffic, const ImageCut& cut);

}  // namespace foldnorm::plan
