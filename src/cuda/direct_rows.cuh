// The direct skeleton: a team loads one row into registers, folds it, maps it and ends. The
// hardware hands out the blocks, which keeps memory busier than any fixed schedule.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/slice.cuh"
#include "plan/row_norm.h"

namespace foldnorm::cuda {

// Whether this block brings the parameters into L2 while all rows load. If every block did, they
// would all queue at the same few lines.
__device__ __forceinline__ bool warms_cache() { return blockIdx.x == 0; }

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes the words seem to change, or the assembler would unpack them early and keep the floats.
template <DType D>
__device__ __forceinline__ void keep_packed(Pack<D>& pack) {
  if constexpr (kSizeOf<D> < 4) {
    for (std::uint32_t& word : pack.word) word = computed_once(word + blockIdx.z);
  }
}

// Where registers are short, a row stays packed and is unpacked anew for each pass.
template <DType D, int K>
__device__ __forceinline__ void unpack_again(Pack<D> (&packs)[K], float* values) {
  unrolled<K>([&](int k) {
    keep_packed(packs[k]);
    packs[k].unpack(values + k * kPackElements<D>);
  });
}

// A thread's share of its team's row. The grid is row blocks by pieces.
template <DType D, int K>
class DirectRow : public PackSlice<kPackElements<D>, K, int> {
 public:
  // A team past the last row repeats that row and writes nothing, so it can join every barrier.
  __device__ __forceinline__ DirectRow(std::int64_t rows, std::int64_t width, int packs,
                                       unsigned row_block, unsigned row_in_block = threadIdx.y)
      : PackSlice<kPackElements<D>, K, int>(static_cast<int>(width), packs, blockIdx.y) {
    const std::int64_t own = std::int64_t{row_block} * blockDim.y + row_in_block;
    is_real = own < rows;
    index = computed_once(is_real ? own : rows - 1);
  }

  template <class AnyRows>
  __device__ __forceinline__ auto start(const AnyRows& rows) const {
    return computed_once(address(rows, index, this->first, kSizeOf<D>));
  }

  // Packs outside the row are zeros.
  __device__ __forceinline__ void load(const ConstRows& from, Pack<D> (&packs)[K]) const {
    const char* from_start = start(from);
    unrolled<K>([&](int k) {
      packs[k] = this->has_pack(k) ? Pack<D>::stream(from_start + bytes_to<D>(k)) : Pack<D>{};
    });
  }

  // Writes pack_of(k) for each pack.
  template <class PackOf>
  __device__ __forceinline__ void store(const Rows& to, PackOf pack_of) const {
    char* to_start = start(to);
    unrolled<K>([&](int k) {
      const Pack<D> pack = pack_of(k);
      if (is_real && this->has_pack(k)) pack.store_global(to_start + bytes_to<D>(k));
    });
  }

  // Where pack k starts, or 0 for one outside the row: a load that always happens needs fewer
  // registers than one that may not.
  __device__ __forceinline__ unsigned column_of(int k) const {
    return this->has_pack(k) ? this->first + k * this->step : 0;
  }

  // Frees the registers in which the compiler would keep each column_of() for its next use.
  __device__ __forceinline__ void forget_columns() {
    this->first = computed_once(this->first + static_cast<int>(blockIdx.z));
  }

  template <DType P>
  __device__ __forceinline__ const char* parameter(const ConstVector& vector, int k) const {
    return static_cast<const char*>(vector.data) + std::size_t{column_of(k)} * kSizeOf<P>;
  }

  template <DType P>
  __device__ __forceinline__ void warm_cache(const ConstVector& vector) const {
    if (warms_cache() && vector.data != nullptr)
      unrolled<K>([&](int k) { prefetch(parameter<P>(vector, k)); });
  }

  std::int64_t index;
  bool is_real;

 private:
  template <DType P>
  __device__ __forceinline__ unsigned bytes_to(int k) const {
    return k * this->step * kSizeOf<P>;
  }
};

// A thread's share of a weight or bias. With kHeld it is loaded at once, so that its latency hides
// behind the row's.
template <DType P, DType D, int K, bool kHeld>
class DirectParameter {
 public:
  using Values = Pack<P, kPackElements<D>>;

  __device__ __forceinline__ DirectParameter(const DirectRow<D, K>& row, const ConstVector& vector)
      : row_(row), vector_(vector) {
    if constexpr (kHeld) {
      unrolled<K>([&](int k) { held_[k] = vector.data != nullptr ? load(k) : Values{}; });
    } else {
      row.template warm_cache<P>(vector);
    }
  }

  // Of a parameter that is there.
  __device__ __forceinline__ Values operator[](int k) const {
    return kHeld ? held_[kHeld ? k : 0] : load(k);
  }

  __device__ __forceinline__ Values or_else(int k, float absent) const {
    return vector_.data != nullptr ? (*this)[k] : Values::filled(absent);
  }

 private:
  __device__ __forceinline__ Values load(int k) const {
    return Values::load(row_.template parameter<P>(vector_, k));
  }

  const DirectRow<D, K>& row_;
  const ConstVector& vector_;
  Values held_[kHeld ? K : 1];
};

// Calls body(maths, input's dtype tag, parameters' dtype tag, index of the variant).
template <int kVariants, class Args, class Body>
void with_direct_kernel(const Args& args, const plan::RowPass& pass, Body&& body) {
  with_norm(args.norm, [&](auto math) {
    with_dtype(args.input.dtype, [&](auto data) {
      with_index<kVariants>(pass.variant, [&](auto index) {
        if (plan::direct_parameters(args) == DType::float32) {
          body(math, data, DTypeTag<DType::float32>{}, index);
        } else {
          body(math, data, data, index);
        }
      });
    });
  });
}

inline Launch direct_launch(const plan::RowPass& pass, int extra_blocks = 0) {
  const Geometry& geometry = pass.geometry;
  return {.grid = dim3(geometry.row_blocks + extra_blocks / geometry.pieces, geometry.pieces),
          .block = dim3(geometry.threads, geometry.teams),
          .cluster = dim3(1, geometry.cluster),
          .shared_bytes = pass.shared_bytes,
          .overlaps = pass.overlaps_caller};
}

}  // namespace foldnorm::cuda
