// Two ways to bring rows through shared memory into a thread's slice, and results back out.
// Copies are asynchronous and private to a warp, so rows in flight cost no registers or barriers.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/slice.cuh"
#include "plan/row_norm.h"

namespace foldnorm::cuda {

// Starts copying the first `bytes` of an aligned pack from global to shared memory.
__device__ __forceinline__ void copy_async(char* to, const char* from, int bytes = kPackBytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
#else
  if (bytes == kPackBytes) return Pack<DType::float32>::load(from).store(to);
  for (int i = 0; i < bytes; ++i) to[i] = from[i];
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups of copies but the newest `pending`, at most 3.
__device__ __forceinline__ void await_copy_groups(int pending) {
#if __CUDA_ARCH__ >= 800
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  asm volatile("cp.async.wait_group 3;" ::: "memory");
#endif
}

// All rows are whole aligned packs of one dtype: each thread copies just what it will read.
template <DType D, int kElements>
class AlignedStager {
 public:
  static constexpr int N = kPackElements<D>;
  using Columns = Slice<N, kElements / N, true>;

  __device__ __forceinline__ AlignedStager(const Columns& slice, const plan::RowPass& /*pass*/,
                                           std::int64_t rows, std::int64_t /*width*/)
      : slice_(slice), rows_(rows) {}

  // Orders one lane's use of shared memory before another's.
  __device__ __forceinline__ void sync() const {}

  __device__ __forceinline__ void fetch(const ConstRows& from, std::int64_t row,
                                        char* buffer) const {
    if (row >= rows_) return;
    const char* start = address(from, row, slice_.first, kSizeOf<D>);
    slice_.for_each_pack(
        [&](int k) { copy_async(slot(buffer, k), start + k * slice_.step * kSizeOf<D>); });
  }

  // Calls take(i, value) for all of the slice's elements. Those outside the row are junk.
  template <class Take>
  __device__ __forceinline__ void read(const ConstRows& /*from*/, std::int64_t /*row*/,
                                       char* buffer, Take take) const {
    slice_.for_all_packs([&](int k) {
      Pack<D>::load(slot(buffer, slice_.has_pack(k) ? k : 0)).for_each(k * N, take);
    });
  }

  __device__ __forceinline__ void round(DType /*dtype*/, float* values) const {
    slice_.for_all_packs([&](int k) { Pack<D>::round(values + k * N).unpack(values + k * N); });
  }

  __device__ __forceinline__ void write(const Rows& to, std::int64_t row,
                                        const float* values) const {
    if (row >= rows_) return;
    char* start = address(to, row, slice_.first, kSizeOf<D>);
    slice_.for_each_pack(
        [&](int k) { Pack<D>::round(values + k * N).store(start + k * slice_.step * kSizeOf<D>); });
  }

 private:
  static __device__ __forceinline__ char* slot(char* buffer, int k) {
    return buffer + ((k * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) * kPackBytes;
  }

  const Columns& slice_;
  std::int64_t rows_;
};

// Each operand has its own dtype and alignment. A *stretch* of adjacent elements moves between
// global and shared memory in aligned packs, and is shifted into place on the way to registers. So
// a thread holds the same columns, and gives the same bits, wherever a row starts.
//
// A stretch is what one warp holds of one row. If the staging is flat, it is all of a warp's rows.
template <int N, int kElements>
class GeneralStager {
 public:
  using Columns = Slice<N, kElements / N, false>;

  __device__ __forceinline__ GeneralStager(const Columns& slice, const plan::RowPass& pass,
                                           std::int64_t rows, std::int64_t width)
      : slice_(slice), pass_(pass), rows_(rows), width_(width) {}

  __device__ __forceinline__ void sync() const { __syncwarp(); }

  __device__ __forceinline__ void fetch(const ConstRows& from, std::int64_t row,
                                        char* buffer) const {
    const int elements = length(row);
    if (elements <= 0) return;
    // The bytes before the start share its aligned pack, so they belong to the same allocation.
    const char* start = stretch_start(from, row);
    const int shift = misalignment(start);
    const int bytes = shift + elements * size_of(from.dtype);
    char* to = input_stretch(buffer, from.dtype);
#pragma unroll 1
    for (int at = mover() * kPackBytes; at < bytes; at += movers() * kPackBytes) {
      copy_async(to + at, start - shift + at, min(bytes - at, kPackBytes));
    }
  }

  template <class Take>
  __device__ __forceinline__ void read(const ConstRows& from, std::int64_t row, char* buffer,
                                       Take take) const {
    const char* stretch =
        input_stretch(buffer, from.dtype) + misalignment(stretch_start(from, row));
    const bool in_place = !flat() && plan::starts_aligned(from);
    with_dtype(from.dtype, [&](auto tag) {
      using Values = Pack<decltype(tag)::value, N>;
      constexpr int kSize = kSizeOf<decltype(tag)::value>;
      const char* own = stretch + offset() * kSize;
      if (in_place) {
        slice_.for_all_packs(
            [&](int k) { Values::load(own + slice_.columns_to(k) * kSize).for_each(k * N, take); });
      } else {
        slice_.for_all_packs([&](int k) {
          Values::load_shifted(own + slice_.columns_to(k) * kSize).for_each(k * N, take);
        });
      }
    });
  }

  __device__ __forceinline__ void round(DType dtype, float* values) const {
    with_dtype(dtype, [&](auto tag) {
      slice_.for_all_packs([&](int k) {
        Pack<decltype(tag)::value, N>::round(values + k * N).unpack(values + k * N);
      });
    });
  }

  __device__ __forceinline__ void write(const Rows& to, std::int64_t row,
                                        const float* values) const {
    char* stretch = shared_memory() + pass_.staging.output_offset +
                    stretch_index() * pass_.staging.output_pitch;
    const bool straight = plan::writes_straight(to, N, width_, flat());
    with_dtype(to.dtype, [&](auto tag) {
      using Values = Pack<decltype(tag)::value, N>;
      constexpr int kSize = kSizeOf<decltype(tag)::value>;
      const auto for_each_rounded = [&](char* own, auto store) {
        slice_.for_each_pack(
            [&](int k) { store(k, Values::round(values + k * N), own + k * slice_.step * kSize); });
      };
      const auto whole = [](int /*k*/, const Values& pack, char* at) { pack.store(at); };
      if (Values::kBytes <= kPackBytes && straight) {
        if (row < rows_) for_each_rounded(address(to, row, slice_.first, kSize), whole);
      } else if (!flat()) {
        for_each_rounded(stretch + offset() * kSize, whole);
      } else {
        for_each_rounded(stretch + offset() * kSize, [&](int k, const Values& pack, char* at) {
#pragma unroll
          for (int j = 0; j < N; ++j) {
            if (k * N + j < slice_.count) pack.store_element(at, j);
          }
        });
      }
    });
    if (straight) return;
    __syncwarp();
    copy_out(stretch_start(to, row), stretch, max(length(row), 0) * size_of(to.dtype));
    __syncwarp();
  }

 private:
  // Aligned packs in the body, and two bytes at a time at the ends.
  __device__ __forceinline__ void copy_out(char* to, const char* from, int bytes) const {
    const int head = min(-misalignment(to) & (kPackBytes - 1), bytes);
    const int body = (bytes - head) & -kPackBytes;
#pragma unroll 1
    for (int at = head + mover() * kPackBytes; at < head + body; at += movers() * kPackBytes) {
      Pack<DType::float16>::load_shifted(from + at).store(to + at);
    }
#pragma unroll 1
    for (int edge = mover() * 2; edge < bytes - body; edge += movers() * 2) {
      const int at = edge < head ? edge : edge + body;
      *reinterpret_cast<std::uint16_t*>(to + at) =
          *reinterpret_cast<const std::uint16_t*>(from + at);
    }
  }

  static __device__ __forceinline__ int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ bool flat() const { return pass_.staging.flat; }

  // The lanes that move one stretch, and this thread's place among them.
  __device__ __forceinline__ int movers() const { return flat() ? kWarp : team_lanes(); }
  __device__ __forceinline__ int mover() const { return thread() & (movers() - 1); }
  __device__ __forceinline__ int stretch_index() const { return thread() >> log2_of(movers()); }
  __device__ __forceinline__ int capacity() const { return movers() * pass_.geometry.packs * N; }

  // The rows and the elements of the stretch that come before this thread's.
  __device__ __forceinline__ int rows_before() const { return mover() >> log2_of(team_lanes()); }
  __device__ __forceinline__ int offset() const {
    return rows_before() * static_cast<int>(width_) + threadIdx.x % kWarp * N;
  }

  __device__ __forceinline__ std::int64_t first_column() const {
    return slice_.first - threadIdx.x % kWarp * N;
  }

  template <class AnyRows>
  __device__ __forceinline__ auto stretch_start(const AnyRows& rows, std::int64_t row) const {
    return address(rows, row - rows_before(), first_column());
  }

  // Elements of the stretch that exist; zero or less if none do.
  __device__ __forceinline__ int length(std::int64_t row) const {
    const std::int64_t rows_left = rows_ - (row - rows_before());
    const std::int64_t rows_held = movers() >> log2_of(team_lanes());
    const auto in_row = static_cast<int>(min(width_ - first_column(), std::int64_t{capacity()}));
    return static_cast<int>(max(min(rows_left, rows_held), std::int64_t{0})) * in_row;
  }

  __device__ __forceinline__ char* input_stretch(char* buffer, DType dtype) const {
    return buffer + stretch_index() * plan::stretch_bytes(capacity(), dtype);
  }

  const Columns& slice_;
  const plan::RowPass& pass_;
  std::int64_t rows_;
  std::int64_t width_;
};

}  // namespace foldnorm::cuda
