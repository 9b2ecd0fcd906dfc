// Tanimoto in PyTorch's order of summation, which tanimoto/plan/exact.h describes. Each product is
// rounded before it is added. No sum is ever −0, so adding a zero for what is absent changes no
// bit.
#include <bit>

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "common/cuda/team_fold.cuh"
#include "common/cuda/unrolled.cuh"
#include "tanimoto/plan/exact.h"

namespace foldnorm::cuda {
namespace {

using plan::ExactPart;
using plan::kExactVector;
using Statistic = Tanimoto::Statistic<>;

// A row's elements from one of them on.
template <DType D>
struct Elements {
  using Vector = Pack<D, kExactVector>;
  const char* start;

  __device__ __forceinline__ Elements operator+(unsigned i) const {
    return {start + std::size_t{i} * kSizeOf<D>};
  }
  __device__ __forceinline__ float operator[](unsigned i) const {
    return load_element<D>((*this + i).start, 0);
  }
  [[nodiscard]] __device__ __forceinline__ bool is_aligned() const {
    return misalignment(start) % Vector::kBytes == 0;
  }

  [[nodiscard]] __device__ __forceinline__ Vector vector() const {
    if constexpr (D == DType::float32) {
      return Vector::scan(start);
    } else {
      return Vector::load_global(start);
    }
  }
};

__device__ __forceinline__ void add_rounded(Statistic& sums, float x, float y) {
  sums = merge(sums, {{__fmul_rn(x, y), __fmul_rn(x, x), __fmul_rn(y, y)}});
}

// Adds the upper half of a team to the lower, until its first thread has the total.
__device__ __forceinline__ Statistic fold_by_halving(Statistic own) {
  float4* slots = reinterpret_cast<float4*>(shared_memory()) + threadIdx.y * blockDim.x;
  for (unsigned half = blockDim.x / 2; half >= kWarp; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) slots[threadIdx.x] = to_slot(own);
    __syncthreads();
    if (threadIdx.x < half) own = merge(own, from_slot<Statistic>(slots[threadIdx.x + half]));
  }
  return fold_lanes(own, team_lanes());
}

// Gives a part's sums to the results, or keeps them for the rest of a row that is cut across.
struct Finish {
  Tanimoto::Results results;
  std::int64_t first_row;
  float4* running;
  bool continues;
  bool ends;

  __device__ __forceinline__ void operator()(unsigned row, Statistic sums) const {
    if (continues) sums = merge(from_slot<Statistic>(*running), sums);
    if (ends) return results(first_row + row, sums);
    *running = to_slot(sums);
  }
};

// One accumulator for each element of a vector, over the vectors from `first` by `step`.
template <int K, DType D, class Load>
__device__ __forceinline__ void add_vectors(Statistic (&sums)[kExactVector], Elements<D> x,
                                            Elements<D> y, unsigned first, unsigned step,
                                            unsigned vectors, Load load) {
#pragma unroll 1
  for (; first < vectors; first += K * step) {
    Pack<D, kExactVector> xs[K] = {};
    Pack<D, kExactVector> ys[K] = {};
    unrolled<K>([&](int k) {
      if (first + k * step >= vectors) return;
      xs[k] = load(x + (first + k * step) * kExactVector);
      ys[k] = load(y + (first + k * step) * kExactVector);
    });
    unrolled<K>([&](int k) {
      unrolled<kExactVector>([&](int j) { add_rounded(sums[j], xs[k][j], ys[k][j]); });
    });
  }
}

// `shift` is how far past a vector's boundary the row would start in PyTorch's tensor of products.
template <int K, DType D>
__device__ __forceinline__ Statistic sum_in_vectors(Elements<D> x, Elements<D> y,
                                                    const ExactPart& part, unsigned line,
                                                    unsigned shift) {
  const unsigned lane = threadIdx.x;
  const unsigned head = -shift % kExactVector;
  const unsigned vectors = (part.width - head) / kExactVector;
  const auto load_edge = [&](bool exists, unsigned i) {
    return line == 0 && exists ? float2{x[i], y[i]} : float2{};
  };
  const unsigned in_tail = head + vectors * kExactVector + lane;
  const float2 before = load_edge(lane - shift < head, lane - shift);
  const float2 after = load_edge(in_tail < part.width, in_tail);

  Statistic sums[kExactVector] = {};
  if (head != 0) add_rounded(sums[0], before.x, before.y);
  const unsigned first = line * part.lanes + lane;
  const unsigned step = part.lines_in_row() * part.lanes;
  if ((x + head).is_aligned() && (y + head).is_aligned()) {
    add_vectors<K>(sums, x + head, y + head, first, step, vectors,
                   [](Elements<D> from) { return from.vector(); });
  } else {
    add_vectors<(K + 1) / 2>(sums, x + head, y + head, first, step, vectors, [](Elements<D> from) {
      const float values[] = {from[0], from[1], from[2], from[3]};
      return Pack<D, kExactVector>::round(values);
    });
  }
  add_rounded(sums[0], after.x, after.y);
  return merge(merge(merge(sums[0], sums[1]), sums[2]), sums[3]);
}

// A short row gives each lane at most four elements. A thread plays four lanes, and so takes the
// first two steps of halving itself.
template <DType D>
__device__ __forceinline__ Statistic sum_elements(Elements<D> x, Elements<D> y,
                                                  const ExactPart& part) {
  Statistic sums[4] = {};
#pragma unroll 1
  for (unsigned first = 0; first < part.width; first += part.lanes) {
    float2 pairs[4] = {};
    unrolled<4>([&](int k) {
      const unsigned lane = threadIdx.x + k * blockDim.x;
      if (lane < part.lanes && first + lane < part.width)
        pairs[k] = {x[first + lane], y[first + lane]};
    });
    unrolled<4>([&](int k) { add_rounded(sums[k], pairs[k].x, pairs[k].y); });
  }
  return merge(merge(sums[0], sums[2]), merge(sums[1], sums[3]));
}

// A team is one of PyTorch's lines. `partials` takes their sums if a row has several.
template <DType D, int K>
__global__ void __launch_bounds__(plan::kMaxExactThreads, 2)
    sum_lines(const __grid_constant__ TanimotoForward args, const __grid_constant__ ExactPart part,
              float4* partials, const __grid_constant__ Finish finish) {
  await_previous_kernel();
  if (partials != nullptr) let_next_kernel_start();
  const unsigned own = blockIdx.x * blockDim.y + threadIdx.y;
  const unsigned row = partials == nullptr ? own : own / part.lines_in_row();
  Statistic sums = {};
  if (row < part.rows) {
    const auto start = [&](const ConstRows& rows) {
      return Elements<D>{address(rows, part.first_row + row, part.first_column, kSizeOf<D>)};
    };
    const auto offset =
        static_cast<unsigned>((part.first_row + row) * args.width + part.first_column);
    sums = part.in_vectors
               ? sum_in_vectors<K>(start(args.x), start(args.y), part,
                                   own - row * part.lines_in_row(), offset % kExactVector)
               : sum_elements(start(args.x), start(args.y), part);
  }
  sums = fold_by_halving(sums);
  if (threadIdx.x != 0 || row >= part.rows) return;
  if (partials == nullptr) return finish(row, sums);
  partials[own] = to_slot(sums);
}

// A team for each row, with a thread for each of PyTorch's blocks, or as many as one block has.
__global__ void __launch_bounds__(plan::kMaxExactThreads)
    merge_lines(const float4* partials, unsigned rows, unsigned lines, unsigned blocks,
                Finish finish) {
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  await_previous_kernel();
  Statistic total = {};
#pragma unroll 1
  for (unsigned block = threadIdx.x; block < blocks && row < rows; block += blockDim.x) {
    const float4* own = partials + (row * blocks + block) * lines;
    Statistic sums[plan::kMaxExactLines] = {};
    unrolled<plan::kMaxExactLines>([&](int line) {
      if (line < lines) sums[line] = from_slot<Statistic>(own[line]);
    });
    unrolled<8>([&](int i) { sums[i] = merge(sums[i], sums[i + 8]); });
    unrolled<4>([&](int i) { sums[i] = merge(sums[i], sums[i + 4]); });
    total = merge(total, merge(merge(sums[0], sums[2]), merge(sums[1], sums[3])));
  }
  total = fold_by_halving(total);
  if (threadIdx.x == 0 && row < rows) finish(row, total);
}

Launch launch_of_teams(unsigned teams, unsigned threads, unsigned block_threads, bool overlaps) {
  const unsigned in_block = std::max(1U, block_threads / threads);
  return {
      .grid = dim3(ceil_div(teams, in_block)),
      .block = dim3(threads, in_block),
      .shared_bytes = threads > kWarp ? static_cast<int>(threads * in_block * sizeof(float4)) : 0,
      .overlaps = overlaps};
}

}  // namespace

template <>
void run(const ExactTanimotoForward& exact, const plan::ExactPlan& plan, const Context& context,
         std::byte* workspace) {
  const TanimotoForward& args = exact.problem;
  auto* running = reinterpret_cast<float4*>(workspace);
  for (const ExactPart& part : plan.parts) {
    const Finish finish = {Tanimoto::results(args, /*is_exact=*/true), part.first_row, running,
                           part.first_column > 0, part.first_column + part.width == args.width};
    float4* partials = part.lines_in_row() > 1 ? running + 1 : nullptr;
    with_index<plan::kExactVectors.size()>(plan.variant, [&](auto index) {
      with_dtype(args.x.dtype, [&](auto tag) {
        launch<sum_lines<decltype(tag)::value, plan::kExactVectors[decltype(index)::value]>>(
            launch_of_teams(part.rows * part.lines_in_row(),
                            part.in_vectors ? part.lanes : ceil_div(part.lanes, 4),
                            plan.block_threads, plan.overlaps_launches),
            context, args, part, partials, finish);
      });
    });
    if (partials == nullptr) continue;
    // A warp to a block, since one SM is slow at so many scattered loads.
    const Launch shape =
        launch_of_teams(part.rows, std::min(std::bit_ceil(part.blocks), part.lanes * part.lines),
                        kWarp, plan.overlaps_launches);
    launch<merge_lines>(shape, context, static_cast<const float4*>(partials), part.rows, part.lines,
                        part.blocks, finish);
  }
}

}  // namespace foldnorm::cuda
