// The direct skeleton: a team loads one aligned row into registers, folds it, maps it and ends.
// The hardware hands out the blocks, which keeps memory busier than any fixed schedule.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/slice.cuh"

namespace foldnorm::cuda {

// A thread's share of its team's row. The grid is row blocks by pieces.
template <DType D, int K>
class DirectRow : public PackSlice<kPackElements<D>, K, int> {
 public:
  static constexpr int N = kPackElements<D>;

  // A team past the last row repeats that row and writes nothing, so it can join every barrier.
  __device__ __forceinline__ DirectRow(std::int64_t rows, std::int64_t width, int packs,
                                       unsigned row_block)
      : PackSlice<N, K, int>(static_cast<int>(width), packs, blockIdx.y) {
    const std::int64_t own = std::int64_t{row_block} * blockDim.y + threadIdx.y;
    is_real = own < rows;
    index = computed_once(is_real ? own : rows - 1);
  }

  __device__ __forceinline__ void load(const ConstRows& from, Pack<D> (&packs)[K]) const {
    const char* start = computed_once(address(from, index, this->first, kSizeOf<D>));
    unrolled<K>([&](int k) {
      packs[k] = {};
      if (this->has_pack(k)) packs[k] = Pack<D>::stream(start + bytes_to<D>(k));
    });
  }

  // Writes pack_of(k) for each pack.
  template <class PackOf>
  __device__ __forceinline__ void store(const Rows& to, PackOf pack_of) const {
    char* start = computed_once(address(to, index, this->first, kSizeOf<D>));
    unrolled<K>([&](int k) {
      const Pack<D> pack = pack_of(k);
      if (is_real && this->has_pack(k)) pack.store_global(start + bytes_to<D>(k));
    });
  }

  template <DType P>
  __device__ __forceinline__ unsigned bytes_to(int k) const {
    return k * this->step * kSizeOf<P>;
  }

  std::int64_t index;
  bool is_real;
};

// A thread's share of a weight or bias, or `absent` in every column if there is none. With kHeld it
// is loaded at once, so that its latency hides behind the row's. A prefetch is no substitute: it
// goes to L2 every time, and all blocks then queue at the same few lines.
template <DType P, DType D, int K, bool kHeld>
class DirectParameter {
 public:
  using Values = Pack<P, kPackElements<D>>;

  __device__ __forceinline__ DirectParameter(const DirectRow<D, K>& row, const ConstVector& vector,
                                             float absent)
      : row_(row), vector_(vector), absent_(absent) {
    if constexpr (kHeld) unrolled<K>([&](int k) { held_[k] = load(k); });
  }

  __device__ __forceinline__ Values operator[](int k) const {
    return kHeld ? held_[kHeld ? k : 0] : load(k);
  }

 private:
  __device__ __forceinline__ bool has(int k) const {
    return vector_.data != nullptr && row_.has_pack(k);
  }

  __device__ __forceinline__ const char* address_of(int k) const {
    return static_cast<const char*>(vector_.data) +
           (row_.first * kSizeOf<P> + row_.template bytes_to<P>(k));
  }

  __device__ __forceinline__ Values load(int k) const {
    return has(k) ? Values::load(address_of(k)) : Values::filled(absent_);
  }

  const DirectRow<D, K>& row_;
  const ConstVector& vector_;
  float absent_;
  Values held_[kHeld ? K : 1];
};

// Calls body(input tag, parameter tag). Parameters have the input's dtype or are float32.
template <class Body>
void with_direct_dtypes(DType input, bool float_parameters, Body&& body) {
  with_dtype(input, [&](auto tag) {
    if (float_parameters) {
      body(tag, DTypeTag<DType::float32>{});
    } else {
      body(tag, tag);
    }
  });
}

inline Launch direct_launch(const plan::RowPass& pass, int extra_blocks = 0) {
  const Geometry& geometry = pass.geometry;
  return {.grid = dim3(geometry.row_blocks + extra_blocks / geometry.pieces, geometry.pieces),
          .block = dim3(geometry.threads, geometry.teams),
          .cluster = dim3(1, geometry.cluster),
          .shared_bytes = pass.shared_bytes};
}

}  // namespace foldnorm::cuda
