// Three ways to bring rows through shared memory into a thread's slice, and results back out.
// Copies are asynchronous and private to a warp, so rows in flight cost no registers or barriers.
//
//   fetch(operand, row, buffer, stage)        starts the copy
//   read(operand, row, buffer, stage, take)   calls take(i, value); what is outside the row is junk
//   round(dtype, values)
//   write(operand, row, values)
//   sync()                                    orders one lane's use of a stage before another's
#pragma once

#include "row_norm/cuda/stretches.cuh"

namespace foldnorm::cuda {

// All rows are whole aligned packs of one dtype: each thread copies just what it will read.
template <DType D, int kElements>
class AlignedStager {
 public:
  static constexpr int N = kPackElements<D>;
  static constexpr int K = kElements / N;
  static constexpr bool kGeneral = false;
  using Slice = PackSlice<N, K>;

  __device__ __forceinline__ AlignedStager(const Slice& slice, const plan::RowPass& pass,
                                           std::int64_t rows, std::int64_t /*width*/)
      : slice_(slice),
        rows_(rows),
        own_(computed_once((threadIdx.y * blockDim.x + threadIdx.x) * kPackBytes)),
        pitch_(pass.staging.inputs[0].pitch) {}

  __device__ __forceinline__ void sync() const {}

  __device__ __forceinline__ void fetch(const ConstRows& from, std::int64_t row,
                                        const plan::Buffer& buffer, char* stage) const {
    if (row >= rows_) return;
    const char* start = address(from, row, slice_.first, kSizeOf<D>);
    slice_.for_each_pack([&](int k) { copy_async(slot(buffer, stage, k), start + bytes_to(k)); });
  }

  template <class Take>
  __device__ __forceinline__ void read(const ConstRows& /*from*/, std::int64_t /*row*/,
                                       const plan::Buffer& buffer, char* stage, Take take) const {
    unrolled<K>([&](int k) {
      Pack<D>::load(slot(buffer, stage, slice_.has_pack(k) ? k : 0)).for_each(k * N, take);
    });
  }

  __device__ __forceinline__ void round(DType /*dtype*/, float* values) const {
    Pack<D, kElements>::round(values).unpack(values);
  }

  __device__ __forceinline__ void write(const Rows& to, std::int64_t row,
                                        const float* values) const {
    char* start = computed_once(address(to, row, slice_.first, kSizeOf<D>));
    unrolled<K>([&](int k) {
      const auto pack = Pack<D>::round(values + k * N);
      if (row < rows_ && slice_.has_pack(k)) pack.store_global(start + bytes_to(k));
    });
  }

 private:
  __device__ __forceinline__ unsigned bytes_to(int k) const { return k * slice_.step * kSizeOf<D>; }

  __device__ __forceinline__ char* slot(const plan::Buffer& buffer, char* stage, int k) const {
    return stage + (buffer.offset + own_ + k * pitch_);
  }

  const Slice& slice_;
  std::int64_t rows_;
  unsigned own_;
  int pitch_;
};

// Each operand has its own dtype and alignment. A thread holds the same columns, and so gives the
// same bits, wherever a row starts.
template <class AnySlice>
class GeneralStager {
 public:
  static constexpr bool kGeneral = true;
  using Slice = AnySlice;

  __device__ __forceinline__ GeneralStager(const Slice& slice, const plan::RowPass& pass,
                                           std::int64_t rows, std::int64_t width)
      : slice_(slice), staging_(pass.staging), stretches_(slice, pass, rows, width), rows_(rows) {}

  __device__ __forceinline__ void sync() const { __syncwarp(); }

  __device__ __forceinline__ void fetch(const ConstRows& from, std::int64_t row,
                                        const plan::Buffer& buffer, char* stage) const {
    stretches_.fetch(from, row, buffer, stage);
  }

  template <class Take>
  __device__ __forceinline__ void read(const ConstRows& from, std::int64_t row,
                                       const plan::Buffer& buffer, char* stage, Take take) const {
    const char* own = stretches_.own_place(from, row, size_of(from.dtype), buffer, stage);
    with_dtype(from.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      if constexpr (N == 1) {
        unrolled<E>([&](int i) { take(i, load_element<D>(own, i)); });
      } else if (plan::starts_aligned(from)) {
        unrolled<E / N>([&](int k) {
          Pack<D, N>::load(own + slice_.columns_to(k) * kSizeOf<D>).for_each(k * N, take);
        });
      } else {
        unrolled<E>([&](int i) {
          take(i, load_element<D>(own + slice_.columns_to(i / N) * kSizeOf<D>, i % N));
        });
      }
    });
  }

  __device__ __forceinline__ void round(DType dtype, float* values) const {
    with_dtype(dtype,
               [&](auto tag) { Pack<decltype(tag)::value, E>::round(values).unpack(values); });
  }

  __device__ __forceinline__ void write(const Rows& to, std::int64_t row,
                                        const float* values) const {
    const bool straight = N > 1 && plan::writes_straight(to, N);
    char* own = stretches_.own_place(to, row, size_of(to.dtype), staging_.output, shared_memory());
    with_dtype(to.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      if constexpr (N > 1) {
        const auto store_packs = [&](char* start) {
          slice_.for_each_pack([&](int k) {
            Pack<D, N>::round(values + k * N).store(start + k * slice_.step * kSizeOf<D>);
          });
        };
        if (N * kSizeOf<D> <= kPackBytes && straight) {
          if (row < rows_) store_packs(address(to, row, slice_.first, kSizeOf<D>));
          return;
        }
        if (plan::starts_aligned(to)) return store_packs(own);
      }
      const auto rounded = Pack<D, E>::round(values);
      slice_.for_each(
          [&](int i, int columns) { rounded.store_element(own + (columns - i) * kSizeOf<D>, i); });
    });
    if (!straight) stretches_.send(to, row);
  }

 private:
  static constexpr int N = Slice::kPack;
  static constexpr int E = Slice::kElements;

  const Slice& slice_;
  const plan::Staging& staging_;
  Stretches<Slice> stretches_;
  std::int64_t rows_;
};

}  // namespace foldnorm::cuda
