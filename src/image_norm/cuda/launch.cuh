// Chooses the kernel of an image norm's pass.
#pragma once

#include "image_norm/cuda/register_tile.cuh"
#include "image_norm/cuda/shared_tile.cuh"

namespace foldnorm::cuda {

void run_rows(const ImageNormForward& args, const plan::GroupRows& plan, bool overlaps,
              const Context& context);
void run_small(const ImageNormForward& args, const plan::SmallImage& plan, bool overlaps,
               const Context& context);
void run_small(const ImageNormBackward& args, const plan::SmallImage& plan, bool overlaps,
               const Context& context);

void add_residual(const ImageNormForward& args, const plan::ImagePass& pass, bool overlaps,
                  const Context& context);
// A fold leaves `partials`. A map takes the groups' `totals`, unless the norm is frozen.
void differentiate_residual(const ImageNormBackward& args, const plan::ImagePass& pass,
                            Partial<Sums<4>>* partials, const Partial<Sums<4>>* totals,
                            const Context& context);

// The counts are tuned for sm_90. Other cards need a few more, as do sides and the B formulas'
// terms.
template <class Piece>
constexpr int registers_for(bool has_more_terms) {
#if __CUDA_ARCH__ == 900
  constexpr int kSpare = 0;
#else
  constexpr int kSpare = 8;
#endif
  return std::min(Piece::kRegisters + kSpare + (has_more_terms && Piece::kHolds ? 8 : 0),
                  65536 / plan::kMaxImageThreads);
}

inline Launch launch_of(const plan::ImagePass& pass, bool overlaps) {
  return {.grid = dim3(pass.blocks),
          .block = dim3(pass.threads),
          .cluster = dim3(pass.cluster),
          .shared_bytes = pass.shared_bytes,
          .overlaps = overlaps};
}

// Calls body(std::type_identity of the piece's class, the launch's shape).
template <bool kBackward, class Body>
void with_piece(const plan::ImagePass& pass, DType dtype, bool overlaps, Body&& body) {
  const Launch shape = launch_of(pass, overlaps);
  with_index<plan::kGrains.size()>(pass.grain, [&](auto grain) {
    constexpr int kGrain = decltype(grain)::value;
    if constexpr (kGrain > 0) {
      if (pass.holds) {
        return with_dtype(dtype, [&](auto tag) {
          body(std::type_identity<RegisterTile<kGrain, kBackward, decltype(tag)::value>>{}, shape);
        });
      }
    }
    body(std::type_identity<SharedTile<kGrain, kBackward>>{}, shape);
  });
}

}  // namespace foldnorm::cuda
