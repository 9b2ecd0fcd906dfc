// A thread's columns of a conditioned row, as row_norm/conditioning.h takes them. Dtypes are
// run-time values, and all of a thread's packs share a branch on one.
//
// Operands are read one after the other, which keeps few of them in registers. They are announced
// to the cache beforehand, so that only the first read waits for memory.
#pragma once

#include "common/cuda/segments.cuh"
#include "row_norm/cuda/slice.cuh"
#include "row_norm/plan/conditioned.h"

namespace foldnorm::cuda {

// As a PackSlice, but its packs may lie anywhere. Those that it has come first.
template <int N, int K>
struct ScatteredSlice {
  static constexpr int kPack = N;
  static constexpr int kPacks = K;

  int column[K];  // 0 for a pack that it does not have
  int count = 0;

  __device__ __forceinline__ ScatteredSlice(const ConditionedNorm& problem, int packs,
                                            bool is_paired, unsigned thread, unsigned piece) {
    const int lanes = team_lanes();
    const int first = ((piece * blockDim.x + thread / kWarp * kWarp) * packs + thread % kWarp) * N;
    unrolled<K>([&](int k) {
      const int own =
          is_paired ? paired(problem, thread + k / 2 * blockDim.x, k % 2) : first + k * lanes * N;
      const bool has = k < packs && own < problem.width;
      column[k] = computed_once(has ? own : 0);
      count += has ? N : 0;
    });
  }

  [[nodiscard]] __device__ __forceinline__ bool has_pack(int k) const { return k * N < count; }

  template <int kSums, class Add>
  __device__ __forceinline__ Sums<kSums> sum(Add add) const {
    return sum_packs<N, K, kSums>(add, [&](int k) { return has_pack(k); });
  }

 private:
  // The columns that pass are paired by halves too, so that a warp's accesses are adjacent.
  static __device__ __forceinline__ int paired(const ConditionedNorm& problem, int pair,
                                               int which) {
    const int half = problem.rotated / 2;
    if (pair * N < half) return problem.interleaved ? 2 * pair + which : pair * N + which * half;
    const int passing_half = (problem.width - problem.rotated + N) / (2 * N) * N;
    const int own = pair * N - half;
    return own < passing_half ? problem.rotated + own + which * passing_half : problem.width;
  }
};

// `kSums` are those of the columns, which a backward pass keeps from row to row.
template <int N, int K, int kSums>
class ConditionedRow {
 public:
  using Device = Gpu;
  using Values = float[N * K];
  using Slice = ScatteredSlice<N, K>;

  __device__ __forceinline__ ConditionedRow(const ConditionedNorm& problem,
                                            const plan::ConditionedRows& rows, const Slice& slice)
      : problem_(problem), rows_(rows), slice_(slice) {}

  __device__ __forceinline__ void go_to(unsigned set, unsigned in_set, bool acts) {
    set_ = set;
    outer_ = in_set / rows_.by_inner;
    inner_ = in_set - outer_ * static_cast<unsigned>(problem_.rows[2]);
    acts_ = acts;
  }

  template <class AnyVolume>
  [[nodiscard]] __device__ __forceinline__ char* start(const AnyVolume& operand) const {
    const std::uint64_t first = set_ * static_cast<std::uint64_t>(operand.strides[0]) +
                                outer_ * static_cast<std::uint64_t>(operand.strides[1]) +
                                inner_ * static_cast<std::uint64_t>(operand.strides[2]);
    return computed_once(const_cast<char*>(static_cast<const char*>(operand.data)) +
                         (first << (operand.dtype == DType::float32 ? 2 : 1)));
  }

  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    unrolled<N * K>(body);
  }

  template <class Body>
  __device__ __forceinline__ void read(const ConstVolume& operand, Body body) const {
    read_at(operand, [&](int k) { return slice_.column[k]; }, body);
  }

  template <class Body>
  __device__ __forceinline__ void read_table(const ConstVolume& table, float past,
                                             Body body) const {
    if (problem_.rotated == problem_.width) return read(table, body);
    read_at(
        table, [&](int k) { return in_table(k); },
        [&](int i, float value) { body(i, rotates(i / N) ? value : past); });
  }

  __device__ __forceinline__ void write(const Volume& operand, const Values& values) const {
    if (!is_there(operand)) return;
    char* row = start(operand);
    with_dtype(operand.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      unrolled<K>([&](int k) {
        const auto pack = Pack<D, N>::round(values + k * N);
        if (acts_ && slice_.has_pack(k)) pack.store_global(at(row, slice_.column[k], kSizeOf<D>));
      });
    });
  }

  __device__ __forceinline__ void expect(const ConstVolume& operand) const {
    if (is_there(operand)) expect_at(operand, [&](int k) { return slice_.column[k]; });
  }

  __device__ __forceinline__ void expect_table(const ConstVolume& table) const {
    expect_at(table, [&](int k) { return in_table(k); });
  }

  __device__ __forceinline__ void round(DType dtype, Values& values) const {
    with_dtype(dtype,
               [&](auto tag) { Pack<decltype(tag)::value, N * K>::round(values).unpack(values); });
  }

  __device__ __forceinline__ void rotate(const Values& values, Values& turned) const {
    const auto by = [&](int distance) {
      each([&](int i) {
        turned[i] = (i & distance) == 0 ? -values[i ^ distance] : values[i ^ distance];
      });
    };
    if (N == 1 || rows_.is_paired) {
      by(N);
    } else {
      by(1);
    }
    if (problem_.rotated == problem_.width) return;
    each([&](int i) { turned[i] = rotates(i / N) ? turned[i] : 0; });
  }

  template <class Term>
  __device__ __forceinline__ void add(SetSum sum, Term term) {
    if (acts_) each([&](int i) { sums[i].value[sum] = term(i, sums[i].value[sum]); });
  }

  Sums<kSums> sums[N * K] = {};

 private:
  static __device__ __forceinline__ char* at(char* row, int column, int size) {
    return row + std::uint64_t{static_cast<unsigned>(column)} * size;
  }

  [[nodiscard]] __device__ __forceinline__ bool rotates(int k) const {
    return slice_.column[k] < problem_.rotated;
  }
  [[nodiscard]] __device__ __forceinline__ int in_table(int k) const {
    return rotates(k) ? slice_.column[k] : 0;
  }

  template <class ColumnOf, class Body>
  __device__ __forceinline__ void read_at(const ConstVolume& operand, ColumnOf column_of,
                                          Body body) const {
    char* row = start(operand);
    with_dtype(operand.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      constexpr int kAtOnce = std::min(K, 16 / Pack<D, N>::kWords);  // as registers allow
      unrolled<K / kAtOnce>([&](int batch) {
        Pack<D, N> packs[kAtOnce];
        const int first = batch * kAtOnce;
        unrolled<kAtOnce>([&](int k) {
          packs[k] = Pack<D, N>::load_global(at(row, column_of(first + k), kSizeOf<D>));
        });
        unrolled<kAtOnce>([&](int k) { packs[k].for_each((first + k) * N, body); });
      });
    });
  }

  template <class ColumnOf>
  __device__ __forceinline__ void expect_at(const ConstVolume& operand, ColumnOf column_of) const {
    char* row = start(operand);
    const int size = size_of(operand.dtype);
    if (rows_.ahead < 4) {
      unrolled<K>([&](int k) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(at(row, column_of(k), size)));
      });
    } else {
      unrolled<K>([&](int k) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(at(row, column_of(k), size)));
      });
    }
  }

  const ConditionedNorm& problem_;
  const plan::ConditionedRows& rows_;
  const Slice& slice_;
  unsigned set_ = 0;
  unsigned outer_ = 0;
  unsigned inner_ = 0;
  bool acts_ = false;
};

// A team's statistic becomes its row's. If the row has several pieces, they meet at `pieces`: a
// first launch leaves them there, and a second, which `maps`, takes them.
template <class Statistic>
__device__ __forceinline__ Statistic join_pieces(const Statistic& own, float4* pieces, bool is_real,
                                                 bool maps) {
  if (gridDim.y == 1) return own;
  if (!maps) {
    if (threadIdx.x == 0 && is_real) pieces[blockIdx.y] = to_slot(own);
    return own;
  }
  auto total = from_slot<Statistic>(pieces[0]);
#pragma unroll 1
  for (unsigned piece = 1; piece < gridDim.y; ++piece)
    total = merge(total, from_slot<Statistic>(pieces[piece]));
  return total;
}

// Calls body(the steps, the pack as a constant, the launch's shape, whether it maps) for each
// launch.
template <class Args, class Body>
void for_each_conditioned_launch(const Args& args, const plan::ConditionedPlan& plan, Body&& body) {
  const Geometry& geometry = plan.geometry;
  const Launch shape = {.grid = dim3(geometry.row_blocks, geometry.pieces),
                        .block = dim3(geometry.threads, geometry.teams),
                        .shared_bytes = plan.shared_bytes,
                        .overlaps = plan.overlaps_launches};
  with_steps(args, [&](auto steps) {
    const auto with_pack = [&](auto pack) {
      if (geometry.pieces > 1) body(steps, pack, shape, false);
      body(steps, pack, shape, true);
    };
    if (plan.pack == 8) return with_pack(std::integral_constant<int, 8>{});
    if (plan.pack == 4) return with_pack(std::integral_constant<int, 4>{});
    with_pack(std::integral_constant<int, 1>{});
  });
}

}  // namespace foldnorm::cuda
