// Each query's best targets, in rounds of a scan and a selection.
#include "fingerprints/cuda/scan.cuh"
#include "fingerprints/cuda/select_ranks.cuh"

namespace foldnorm::cuda {
namespace {

// A batch of queries in one round. Its arrays are in the workspace.
template <class Metric>
struct Round {
  static constexpr bool kFilters = true;
  FingerprintTopK args;
  float empty;
  unsigned capacity;
  unsigned sorted;
  unsigned first_size;  // in the first round, whose sample is all candidates; else 0
  bool is_last;
  Rank* candidates;
  Rank* sort_rooms;  // null: in shared memory
  Rank* bounds;
  unsigned* counts;
  Metric metric;

  [[nodiscard]] __device__ __forceinline__ Rank bound(int query) const {
    return first_size > 0 ? 0 : bounds[query];
  }

  [[nodiscard]] __device__ __forceinline__ Rank* candidates_of(unsigned query) const {
    return candidates + std::uint64_t{query} * capacity;
  }

  [[nodiscard]] __device__ __forceinline__ Rank rank(int query, int target,
                                                     typename Metric::Counts bits) const {
    return is_own(args.pairs, query, target) ? 0 : rank_of(score_of(bits, empty), target);
  }

  __device__ __forceinline__ void take(const Pair<Metric>& pair) const {
    const Rank own = rank(pair.query, pair.target, pair.bits);
    const bool stays = pair.exists && own >= pair.bound;
    const unsigned place =
        first_size > 0 ? pair.position : place_in_list(counts + pair.query, stays);
    if (stays && place < capacity) candidates_of(pair.query)[place] = own;
  }
};

template <class Metric>
__device__ __forceinline__ auto weighted(const Metric& metric, BitCounts bits,
                                         const unsigned char* query, int bytes) {
  if constexpr (std::is_same_v<Metric, TanimotoMetric>) {
    return bits;
  } else {
    int of_query = 0;
    for (int i = 0; i < bytes; ++i) of_query += __popc(query[i]);
    return metric.counts(bits.common, of_query, bits.either + bits.common - of_query);
  }
}

// For a query whose candidates did not fit, which the plan makes all but impossible. One block goes
// through all targets, and keeps only the best whenever the list is nearly full.
template <class Metric>
__device__ unsigned list_anew(const Round<Metric>& round, Rank bound, Rank* best) {
  __shared__ unsigned listed;
  const FingerprintPairs& pairs = round.args.pairs;
  const auto k = static_cast<unsigned>(round.args.k);
  const unsigned char* query = row_of(pairs.queries, blockIdx.x);
  Rank* candidates = round.candidates_of(blockIdx.x);
  unsigned count = 0;
  for (std::int64_t first = 0; first < pairs.targets.count; first += blockDim.x) {
    if (count + blockDim.x > round.capacity) {
      select_ranks<Metric>(candidates, count, k, best, round.sorted);
      for (unsigned i = threadIdx.x; i < k; i += blockDim.x) candidates[i] = best[i];
      bound = best[k - 1];
      count = k;
    }
    __syncthreads();
    if (threadIdx.x == 0) listed = count;
    __syncthreads();
    if (const std::int64_t row = first + threadIdx.x; row < pairs.targets.count) {
      const unsigned char* target = row_of(pairs.targets, row);
      BitCounts bits = {};
      for (int i = 0; i < pairs.bytes; ++i) {
        bits.common += __popc(query[i] & target[i]);
        bits.either += __popc(query[i] | target[i]);
      }
      const Rank rank = round.rank(blockIdx.x, static_cast<int>(row),
                                   weighted(round.metric, bits, query, pairs.bytes));
      if (rank >= bound) candidates[atomicAdd(&listed, 1)] = rank;
    }
    __syncthreads();
    count = listed;
  }
  return count;
}

// A block for each query.
template <class Metric>
__global__ void __launch_bounds__(plan::kSelectThreads)
    select_best(const __grid_constant__ Round<Metric> round) {
  const std::int64_t query = blockIdx.x;
  const auto k = static_cast<unsigned>(round.args.k);
  Rank* best = round.sort_rooms != nullptr ? round.sort_rooms + query * round.sorted
                                           : reinterpret_cast<Rank*>(shared_memory());
  await_previous_kernel();
  if (!round.is_last) let_next_kernel_start();
  const Rank bound = round.bound(blockIdx.x);
  unsigned count = round.first_size > 0 ? round.first_size : round.counts[query];
  // Any part of a sample gives a valid bound.
  if (count > round.capacity)
    count = round.is_last ? list_anew(round, bound, best) : round.capacity;
  select_ranks<Metric>(round.candidates_of(blockIdx.x), count, k, best, round.sorted);
  if (round.is_last) {
    for (unsigned i = threadIdx.x; i < k; i += blockDim.x) {
      round.args.scores[query * k + i] = score_in(best[i]);
      round.args.indices[query * k + i] = index_in(best[i]);
    }
  } else if (threadIdx.x == 0) {
    round.bounds[query] = std::max(bound, best[k - 1]);
    round.counts[query] = 0;
  }
}

FingerprintTopK batch_of(FingerprintTopK args, std::int64_t first, std::int64_t most) {
  Fingerprints& queries = args.pairs.queries;
  queries = {row_of(queries, first), std::min(most, queries.count - first), queries.stride};
  if (args.pairs.first_own >= 0) args.pairs.first_own += first;
  args.scores += first * args.k;
  args.indices += first * args.k;
  return args;
}

template <class Metric>
void run_rounds(const FingerprintTopK& args, const plan::TopKPlan& plan, const Context& context,
                std::byte* workspace, Metric metric) {
  Round<Metric> round = {.empty = static_cast<float>(args.pairs.empty),
                         .capacity = static_cast<unsigned>(plan.capacity),
                         .sorted = static_cast<unsigned>(plan.sorted),
                         .bounds = reinterpret_cast<Rank*>(workspace),
                         .metric = metric};
  round.counts = reinterpret_cast<unsigned*>(round.bounds + plan.batch);
  round.candidates = round.bounds + 2 * plan.batch;
  if (!plan.sorts_on_chip()) round.sort_rooms = round.candidates + plan.batch * plan.capacity;
  for (std::int64_t first = 0; first < args.pairs.queries.count; first += plan.batch) {
    round.args = batch_of(args, first, plan.batch);
    for (int i = 0; i < plan.rounds; ++i) {
      round.first_size = i == 0 ? plan.scans[i].sample_size : 0;
      round.is_last = i == plan.rounds - 1;
      launch_scan(round.args.pairs, plan.scans[i], round, context);
      launch<select_best<Metric>>(
          {.grid = dim3(round.args.pairs.queries.count),
           .block = dim3(plan::kSelectThreads),
           .shared_bytes = plan.sorts_on_chip() ? static_cast<int>(plan.sorted * sizeof(Rank)) : 0,
           .overlaps = plan.scans[i].overlaps_launches},
          context, round);
    }
  }
}

}  // namespace

template <>
void run(const FingerprintTopK& args, const plan::TopKPlan& plan, const Context& context,
         std::byte* workspace) {
  with_metric(args.pairs, [&](auto metric) { run_rounds(args, plan, context, workspace, metric); });
}

}  // namespace foldnorm::cuda
