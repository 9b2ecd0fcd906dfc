// Chooses the kernel of an image norm's pass.
#pragma once

#include "cuda/held_piece.cuh"
#include "cuda/tiled_piece.cuh"

namespace foldnorm::cuda {

// Calls body(std::type_identity of the piece's class, the launch's shape).
template <bool kBackward, class Body>
void with_piece(const plan::ImagePass& pass, DType dtype, bool overlaps, Body&& body) {
  const Launch shape = {.grid = dim3(pass.blocks),
                        .block = dim3(pass.threads),
                        .cluster = dim3(pass.cluster),
                        .shared_bytes = pass.shared_bytes,
                        .overlaps = overlaps};
  with_index<plan::kGrains.size()>(pass.grain, [&](auto grain) {
    constexpr int kGrain = decltype(grain)::value;
    if constexpr (kGrain > 0) {
      if (pass.holds) {
        return with_dtype(dtype, [&](auto tag) {
          body(std::type_identity<HeldPiece<kGrain, kBackward, decltype(tag)::value>>{}, shape);
        });
      }
    }
    body(std::type_identity<TiledPiece<kGrain, kBackward>>{}, shape);
  });
}

}  // namespace foldnorm::cuda
