// The register skeleton: a team loads one row into registers, folds it, maps it and ends. The
// hardware hands out the blocks, which keeps memory busier than any fixed schedule.
#pragma once

#include "common/cuda/launch.cuh"
#include "row_norm/cuda/slice.cuh"
#include "row_norm/plan/plan.h"

namespace foldnorm::cuda {

// Whether this block brings the parameters into L2 while all rows load. If every block did, they
// would all queue at the same few lines.
__device__ __forceinline__ bool warms_cache() { return blockIdx.x == 0; }

// An *opaque zero*: no grid has a third dimension, but the assembler cannot know. Adding it makes a
// value seem new, so what was derived from the old one is not kept in registers.
__device__ __forceinline__ unsigned opaque_zero() { return blockIdx.z; }

// Makes the words seem to change, or the assembler would unpack them early and keep the floats.
template <DType D>
__device__ __forceinline__ void keep_packed(Pack<D>& pack) {
  if constexpr (kSizeOf<D> < 4) {
    for (std::uint32_t& word : pack.word) word = computed_once(word + opaque_zero());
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
//
// With kLanes, its packs are single elements, which suit any width and alignment. The team then has
// that many lanes in a warp, so that their distances are constants.
template <DType D, int K, int kLanes = 0>
class RegisterRow : public PackSlice<kLanes == 0 ? kPackElements<D> : 1, K, int> {
 public:
  static constexpr int N = RegisterRow::kPack;
  using Values = Pack<D, N>;

  // A team past the last row repeats that row and writes nothing, so it can join every barrier.
  __device__ __forceinline__ RegisterRow(std::int64_t rows, std::int64_t width, int packs,
                                         unsigned row_block, unsigned row_in_block = threadIdx.y)
      : PackSlice<N, K, int>(static_cast<int>(width), packs, blockIdx.y,
                             N == 1 ? kLanes : team_lanes()) {
    const std::int64_t own = std::int64_t{row_block} * blockDim.y + row_in_block;
    is_real = own < rows;
    index = computed_once(is_real ? own : rows - 1);
  }

  template <class AnyRows>
  __device__ __forceinline__ auto start(const AnyRows& rows) const {
    return computed_once(address(rows, index, this->first, kSizeOf<D>));
  }

  // Packs outside the row are zeros.
  __device__ __forceinline__ void load(const ConstRows& from, Values (&packs)[K]) const {
    const char* from_start = start(from);
    unrolled<K>([&](int k) {
      packs[k] = this->has_pack(k) ? read(from_start + bytes_to<D>(k)) : Values{};
    });
  }

  // Writes pack_of(k) for each pack.
  template <class PackOf>
  __device__ __forceinline__ void store(const Rows& to, PackOf pack_of) const {
    char* to_start = start(to);
    unrolled<K>([&](int k) {
      const Values pack = pack_of(k);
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
    this->first = computed_once(this->first + static_cast<int>(opaque_zero()));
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
  // Neighbouring warps share the sectors of single elements, so those go through L1.
  static __device__ __forceinline__ Values read(const char* from) {
    if constexpr (N == 1) {
      return Values::load_global(from);
    } else {
      return Values::stream(from);
    }
  }

  template <DType P>
  __device__ __forceinline__ unsigned bytes_to(int k) const {
    return k * this->step * kSizeOf<P>;
  }
};

// A thread's share of a weight or bias. With kHeld it is loaded at once, so that its latency hides
// behind the row's.
template <DType P, DType D, int K, bool kHeld, int kLanes = 0>
class RegisterParameter {
 public:
  using Row = RegisterRow<D, K, kLanes>;
  using Values = Pack<P, Row::N>;

  __device__ __forceinline__ RegisterParameter(const Row& row, const ConstVector& vector)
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
    if constexpr (Row::N == 1) {
      const char* first =
          static_cast<const char*>(vector_.data) + std::int64_t{row_.first} * kSizeOf<P>;
      return row_.has_pack(k) ? Values::load(first + k * kLanes * kSizeOf<P>) : Values{};
    } else {
      return Values::load(row_.template parameter<P>(vector_, k));
    }
  }

  const Row& row_;
  const ConstVector& vector_;
  Values held_[kHeld ? K : 1];
};

// Calls body(math, input's dtype tag, parameters' dtype tag, index of the variant).
template <int kVariants, class Math, class Args, class Body>
void with_variant(Math math, const Args& args, const plan::RowPass& pass, Body&& body) {
  with_dtype(args.input.dtype, [&](auto data) {
    with_index<kVariants>(pass.variant, [&](auto index) {
      if (plan::parameter_dtype(args) == DType::float32) {
        body(math, data, DTypeTag<DType::float32>{}, index);
      } else {
        body(math, data, data, index);
      }
    });
  });
}

// The same for a kernel that is compiled for the affine epilogue alone.
template <int kVariants, class Args, class Body>
void with_affine_variant(const Args& args, const plan::RowPass& pass, Body&& body) {
  plan::require(!is_fused(args.epilogue), "this kernel has no fused epilogue");
  with_norm(args.norm, [&](auto math) { with_variant<kVariants>(math, args, pass, body); });
}

// The same for the register kernel itself. A last argument says whether it is the scalar one.
template <plan::Kernels kKernels(bool), class Args, class Body>
void with_packs_or_scalars(const Args& args, const plan::RowPass& pass, Body&& body) {
  if (pass.pack == 1) {
    return with_affine_variant<plan::kScalarVariants.size()>(
        args, pass, [&](auto... choices) { body(choices..., std::true_type{}); });
  }
  with_math<Gpu>(args, [&]<class Math>(Math math) {
    with_variant<kKernels(Math::Epilogue::kIsFused).registers.size()>(
        math, args, pass, [&](auto... choices) { body(choices..., std::false_type{}); });
  });
}

template <plan::Kernels kKernels(bool), class Math, int kIndex, bool kScalar>
constexpr plan::Variant kRegisterVariant =
    (kScalar ? plan::kScalarVariants : kKernels(Math::Epilogue::kIsFused).registers)[kIndex];

inline Launch register_launch(const plan::RowPass& pass, int extra_blocks = 0) {
  const Geometry& geometry = pass.geometry;
  return {.grid = dim3(geometry.row_blocks + extra_blocks / geometry.pieces, geometry.pieces),
          .block = dim3(geometry.threads, geometry.teams),
          .cluster = dim3(1, geometry.cluster),
          .shared_bytes = pass.shared_bytes,
          .overlaps = pass.overlaps};
}

}  // namespace foldnorm::cuda
