// A thread's columns of a conditioned row, as row_norm/conditioning.h takes them. Dtypes are
// run-time values, and all of a thread's packs share a branch on one.
// Operands are read one after the other, which keeps few of them in registers.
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

// The kernels take strides in bytes, which halves the work of finding a row.
template <class... Volumes>
void count_bytes(ConditionedNorm& problem, Volumes&... others) {
  const auto convert = [](auto& volume) {
    for (std::int64_t& step : volume.strides) step *= size_of(volume.dtype);
  };
  for (ConstVolume* each : {&problem.input, &problem.weight, &problem.bias, &problem.scale,
                            &problem.shift, &problem.gate, &problem.cos, &problem.sin})
    convert(*each);
  (convert(others), ...);
}

// Where one row is in each operand.
struct RowPlace {
  unsigned set;
  unsigned outer;
  unsigned inner;

  __device__ __forceinline__ RowPlace(const plan::ConditionedRows& rows, unsigned own_set,
                                      unsigned in_set)
      : set(own_set), outer(in_set / rows.by_inner), inner(in_set - outer * rows.inner) {}

  [[nodiscard]] __device__ __forceinline__ RowPlace
  after(const std::array<unsigned, 3>& step) const {
    RowPlace next = *this;
    next.set += step[0];
    next.outer += step[1];
    next.inner += step[2];
    return next;
  }

  template <class AnyVolume>
  [[nodiscard]] __device__ __forceinline__ char* in(const AnyVolume& operand) const {
    return computed_once(const_cast<char*>(static_cast<const char*>(operand.data)) +
                         set * static_cast<std::uint64_t>(operand.strides[0]) +
                         outer * static_cast<std::uint64_t>(operand.strides[1]) +
                         inner * static_cast<std::uint64_t>(operand.strides[2]));
  }
};

template <DType D>
__device__ __forceinline__ char* at_column(char* row, int column) {
  return row + std::uint64_t{static_cast<unsigned>(column)} * kSizeOf<D>;
}

// It changes nothing unless it `acts`. `sums` has those of its columns, in a backward pass.
template <int N, int K, class Stages, class ColumnSums = void>
class ConditionedRow {
 public:
  using Device = Gpu;
  using Values = float[N * K];
  using Slice = ScatteredSlice<N, K>;

  __device__ __forceinline__ ConditionedRow(const ConditionedNorm& problem, const Slice& slice,
                                            const RowPlace& place, bool acts, const Stages& stages,
                                            ColumnSums* sums = nullptr)
      : problem_(problem),
        slice_(slice),
        place_(place),
        acts_(acts),
        stages_(stages),
        sums_(sums) {}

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
        table, [&](int k) { return rotates(k) ? slice_.column[k] : 0; },
        [&](int i, float value) { body(i, rotates(i / N) ? value : past); });
  }

  // Starts to bring its columns of any row into L2.
  __device__ __forceinline__ void ask_for(const ConstVolume& operand, const RowPlace& place) const {
    const char* row = place.in(operand);
    unrolled<K>([&](int k) { prefetch(row + slice_.column[k] * size_of(operand.dtype)); });
  }

  __device__ __forceinline__ void write(const Volume& operand, const Values& values) const {
    if (!is_there(operand)) return;
    char* row = place_.in(operand);
    with_dtype(operand.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      unrolled<K>([&](int k) {
        const auto pack = Pack<D, N>::round(values + k * N);
        if (acts_ && slice_.has_pack(k)) pack.store_global(at_column<D>(row, slice_.column[k]));
      });
    });
  }

  __device__ __forceinline__ void round(DType dtype, Values& values) const {
    with_dtype(dtype,
               [&](auto tag) { Pack<decltype(tag)::value, N * K>::round(values).unpack(values); });
  }

  // Calls body(i, the element that it rotates with if it rotates).
  template <class Body>
  __device__ __forceinline__ void each_with_partner(Body body) const {
    if (N == 1 || !problem_.interleaved) return each([&](int i) { body(i, i ^ N); });
    each([&](int i) { body(i, i ^ 1); });
  }

  [[nodiscard]] __device__ __forceinline__ bool rotates(int pack) const {
    return slice_.column[pack] < problem_.rotated;
  }

  __device__ __forceinline__ void rotate(const Values& values, Values& turned) const {
    each_with_partner(
        [&](int i, int partner) { turned[i] = i < partner ? -values[partner] : values[partner]; });
    if (problem_.rotated == problem_.width) return;
    each([&](int i) { turned[i] = rotates(i / N) ? turned[i] : 0; });
  }

  template <class Term>
  __device__ __forceinline__ void add(SetSum sum, Term term) const {
    if (acts_) each([&](int i) { sums_[i].value[sum] = term(i, sums_[i].value[sum]); });
  }

 private:
  template <class ColumnOf, class Body>
  __device__ __forceinline__ void read_at(const ConstVolume& operand, ColumnOf column_of,
                                          Body body) const {
    if constexpr (Stages::kHasAny) {
      if (stages_.read(operand, body)) return;
    }
    char* row = place_.in(operand);
    with_dtype(operand.dtype, [&](auto tag) {
      constexpr DType D = decltype(tag)::value;
      constexpr int kAtOnce = std::min(K, 20 / Pack<D, N>::kWords);  // as registers allow
      unrolled<ceil_div(K, kAtOnce)>([&](int batch) {
        Pack<D, N> packs[kAtOnce];
        const auto for_each_pack = [&](auto step) {
          unrolled<kAtOnce>([&](int k) {
            if (batch * kAtOnce + k < K) step(packs[k], batch * kAtOnce + k);
          });
        };
        for_each_pack([&](auto& pack, int k) {
          pack = Pack<D, N>::load_global(at_column<D>(row, column_of(k)));
        });
        for_each_pack([&](const auto& pack, int k) { pack.for_each(k * N, body); });
      });
    });
  }

  const ConditionedNorm& problem_;
  const Slice& slice_;
  const RowPlace& place_;
  bool acts_;
  const Stages& stages_;
  ColumnSums* sums_;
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
