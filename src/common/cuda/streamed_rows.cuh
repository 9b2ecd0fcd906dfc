// The streamed skeleton, for operators that touch each element once: a piece of a row flows
// through its team's registers. The grid has the pieces of one row side by side.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "common/cuda/team_fold.cuh"

namespace foldnorm::cuda {

struct StreamedPiece {
  std::int64_t row;  // may be past the last one
  unsigned piece;
  std::int64_t first;  // column
  int length;

  __device__ __forceinline__ StreamedPiece(unsigned block, unsigned pieces, int piece_width,
                                           std::int64_t width) {
    const unsigned row_block = pieces == 1 ? block : block / pieces;
    piece = block - row_block * pieces;
    row = std::int64_t{row_block} * blockDim.y + threadIdx.y;
    first = std::int64_t{piece} * piece_width;
    length = static_cast<int>(min(width - first, std::int64_t{piece_width}));
  }

  // Visits this thread's share of two pieces that start at `a` and `b`: on_pack(index, a's pack,
  // b's pack) in the aligned body and on_element(index, a's, b's) around it. Without `in_step`,
  // which says that all operands reach alignment at the same element, there is no body. loaded()
  // runs while loads are in flight, before the first use. kKeep leaves what was read in the caches.
  template <DType D, int K, bool kKeep, class Loaded, class OnPack, class OnElement>
  __device__ __forceinline__ void visit(const char* a, const char* b, bool in_step, Loaded loaded,
                                        OnPack on_pack, OnElement on_element) const {
    constexpr int N = kPackElements<D>;
    const int threads = static_cast<int>(blockDim.x);
    const int thread = static_cast<int>(threadIdx.x);
    const int head =
        in_step ? min((-misalignment(a) & (kPackBytes - 1)) / kSizeOf<D>, length) : length;
    const int body = (length - head) & -N;
    sweep<K>(
        head + thread * N, threads * N, head + body,
        [&](const char* from, int i) {
          return kKeep ? Pack<D>::load(from + i * kSizeOf<D>)
                       : Pack<D>::scan(from + i * kSizeOf<D>);
        },
        a, b, loaded, on_pack);
    visit_edges<D>(a, b, head, body, loaded, on_element);
  }

  // The same for pieces that are out of step, and only read. The body keeps a pack away from both
  // ends, so that what is loaded around it lies inside.
  template <DType D, class OnPack, class OnElement>
  __device__ __forceinline__ void visit_shifting(const char* a, const char* b, OnPack on_pack,
                                                 OnElement on_element) const {
    constexpr int N = kPackElements<D>;
    const int head = min(N, length);
    const int body = max(length - 2 * N, 0) & -N;
    sweep<2>(
        head + threadIdx.x * N, blockDim.x * N, head + body,
        [](const char* from, int i) { return StraddlingPack<D>::load(from + i * kSizeOf<D>); }, a,
        b, [] {},
        [&](int i, const StraddlingPack<D>& from_a, const StraddlingPack<D>& from_b) {
          on_pack(i, from_a.shifted(misalignment(a)), from_b.shifted(misalignment(b)));
        });
    visit_edges<D>(a, b, head, body, [] {}, on_element);
  }

 private:
  template <DType D, class Loaded, class OnElement>
  __device__ __forceinline__ void visit_edges(const char* a, const char* b, int head, int body,
                                              Loaded loaded, OnElement on_element) const {
    const auto skip_body = [&](int edge) { return edge < head ? edge : edge + body; };
    sweep<4>(
        threadIdx.x, blockDim.x, length - body,
        [&](const char* from, int edge) { return load_element<D>(from, skip_body(edge)); }, a, b,
        loaded,
        [&](int edge, float from_a, float from_b) { on_element(skip_body(edge), from_a, from_b); });
  }

  // For i from `first` by `step` below `end`, with K loads of each input in flight.
  template <int K, class Load, class Loaded, class Use>
  static __device__ __forceinline__ void sweep(int first, int step, int end, Load load,
                                               const char* a, const char* b, Loaded loaded,
                                               Use use) {
#pragma unroll 1
    for (; first < end; first += K * step) {
      decltype(load(a, 0)) from_a[K] = {};
      decltype(load(b, 0)) from_b[K] = {};
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (first + k * step >= end) continue;
        from_a[k] = load(a, first + k * step);
        from_b[k] = load(b, first + k * step);
      }
      loaded();
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (first + k * step < end) use(first + k * step, from_a[k], from_b[k]);
      }
    }
  }
};

inline Launch streamed_launch(const Geometry& geometry, bool overlaps) {
  return {.grid = dim3(geometry.row_blocks * geometry.pieces),
          .block = dim3(geometry.threads, geometry.teams),
          .cluster = dim3(geometry.cluster),
          .overlaps = overlaps};
}

}  // namespace foldnorm::cuda
