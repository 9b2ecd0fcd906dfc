// The fingerprint searches. Compiled once for each way to count bits.
#include <atomic>

#include "common/cpu/instruction_set.h"
#include "fingerprints/cpu/scan.h"

namespace foldnorm::cpu::FOLDNORM_ISA {
namespace {

template <class Body>
void for_each_index(ParallelFor parallel_for, std::int64_t count, const Body& body) {
  const auto some = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i);
  };
  if (parallel_for == nullptr || count <= 1) return some(0, count);
  parallel_for(count, some);
}

// Calls body(task, its piece of the targets, the metric).
template <class Body>
void for_each_task(const FingerprintPairs& pairs, const plan::CpuPlan& plan,
                   ParallelFor parallel_for, const Body& body) {
  for_each_index(parallel_for, plan.slabs * plan.pieces, [&](std::int64_t index) {
    const std::int64_t slab = index % plan.slabs * plan.slab_rows;
    const std::int64_t end = std::min(slab + plan.slab_rows, pairs.queries.count);
    const std::int64_t piece = index / plan.slabs;
    const std::int64_t targets = pairs.targets.count;
    for (std::int64_t first = slab; first < end; first += kTaskQueries) {
      const ScanTask task = {pairs, first,
                             static_cast<int>(std::min<std::int64_t>(kTaskQueries, end - first)),
                             piece * targets / plan.pieces, (piece + 1) * targets / plan.pieces};
      with_metric(pairs, [&](auto metric) { body(task, piece, metric); });
    }
  });
}

template <class Metric>
struct StoreScores {
  float* scores;
  std::int64_t targets;
  float empty;
  Metric metric;

  static float share(int /*query*/) { return 0; }

  void take(int query, std::int64_t target, typename Metric::Counts bits) const {
    scores[query * targets + target] = score_of(bits, empty);
  }
};

void fingerprint_scores(const FingerprintScores& args, const plan::CpuPlan& plan,
                        ParallelFor parallel_for, std::byte* /*workspace*/) {
  const std::int64_t targets = args.pairs.targets.count;
  for_each_task(args.pairs, plan, parallel_for,
                [&](const ScanTask& task, std::int64_t /*piece*/, auto metric) {
                  StoreScores<decltype(metric)> sink = {
                      args.scores + task.first_query * targets, targets,
                      static_cast<float>(args.pairs.empty), metric};
                  scan(task, sink);
                });
}

constexpr auto kIsBetter = [](Rank a, Rank b) { return a > b; };

// A heap of k ranks for each query, with the worst on top. They start as zeros.
template <class Metric>
class KeepBest {
 public:
  KeepBest(const ScanTask& task, std::int64_t k, Rank* heaps, std::int64_t pitch, Metric metric)
      : metric(metric), task_(task), k_(k), heaps_(heaps), pitch_(pitch) {
    for (int query = 0; query < task.queries; ++query) std::fill_n(heaps + query * pitch, k, 0);
  }

  [[nodiscard]] float share(int query) const { return shares_[query]; }

  void take(int query, std::int64_t target, typename Metric::Counts bits) {
    Rank* heap = heaps_ + query * pitch_;
    const Rank rank = rank_of(score_of(bits, static_cast<float>(task_.pairs.empty)), target);
    if (rank < heap[0] || is_own(task_.pairs, task_.first_query + query, target)) return;
    std::pop_heap(heap, heap + k_, kIsBetter);
    heap[k_ - 1] = rank;
    std::push_heap(heap, heap + k_, kIsBetter);
    shares_[query] = metric.least_share(score_in(heap[0]));
  }

  const Metric metric;

 private:
  const ScanTask& task_;
  std::int64_t k_;
  Rank* heaps_;
  std::int64_t pitch_;
  std::array<float, plan::kCpuMostQueries> shares_ = {};
};

void fingerprint_top_k(const FingerprintTopK& args, const plan::CpuPlan& plan,
                       ParallelFor parallel_for, std::byte* workspace) {
  // A query's one heap lies where its indices will.
  auto* heaps =
      plan.pieces == 1 ? reinterpret_cast<Rank*>(args.indices) : reinterpret_cast<Rank*>(workspace);
  const std::int64_t pitch = plan.pieces * args.k;
  for_each_task(args.pairs, plan, parallel_for,
                [&](const ScanTask& task, std::int64_t piece, auto metric) {
                  KeepBest sink(task, args.k, heaps + task.first_query * pitch + piece * args.k,
                                pitch, metric);
                  scan(task, sink);
                });
  for_each_index(parallel_for, args.pairs.queries.count, [&](std::int64_t query) {
    Rank* ranks = heaps + query * pitch;
    std::partial_sort(ranks, ranks + args.k, ranks + pitch, kIsBetter);
    for (std::int64_t i = 0; i < args.k; ++i) {
      args.scores[query * args.k + i] = score_in(ranks[i]);
      args.indices[query * args.k + i] = index_in(ranks[i]);
    }
  });
}

// Gathers matches, so that threads seldom meet at the shared count.
template <class Metric>
class ListMatches {
 public:
  ListMatches(const FingerprintsWithin& args, std::int64_t first_query, Metric metric)
      : metric(metric),
        args_(args),
        threshold_(args),
        share_(metric.least_share(threshold_.score())),
        first_query_(first_query) {}

  [[nodiscard]] float share(int /*query*/) const { return share_; }

  void take(int query, std::int64_t target, typename Metric::Counts bits) {
    if (!threshold_.is_reached(bits) || is_own(args_.pairs, first_query_ + query, target)) return;
    found_[count_] = (first_query_ + query) * args_.pairs.targets.count + target;
    scores_[count_] = score_of(bits, static_cast<float>(args_.pairs.empty));
    if (++count_ == kGathered) flush();
  }

  void flush() {
    const std::int64_t first = std::atomic_ref(*args_.count).fetch_add(count_);
    for (int i = 0; i < count_ && first + i < args_.capacity; ++i) {
      args_.found[first + i] = found_[i];
      args_.scores[first + i] = scores_[i];
    }
    count_ = 0;
  }

  const Metric metric;

 private:
  static constexpr int kGathered = 256;

  const FingerprintsWithin& args_;
  typename Metric::Threshold threshold_;
  float share_;
  std::int64_t first_query_;
  int count_ = 0;
  std::array<std::int64_t, kGathered> found_ = {};
  std::array<float, kGathered> scores_ = {};
};

void fingerprints_within(const FingerprintsWithin& args, const plan::CpuPlan& plan,
                         ParallelFor parallel_for, std::byte* /*workspace*/) {
  *args.count = 0;
  for_each_task(args.pairs, plan, parallel_for,
                [&](const ScanTask& task, std::int64_t /*piece*/, auto metric) {
                  ListMatches sink(args, task.first_query, metric);
                  scan(task, sink);
                  sink.flush();
                });
}

// Not every processor with AVX-512 has its popcount. The volatile keeps the kernel's instructions
// behind the question.
template <auto kKernel, class Args>
void if_it_counts(const Args& args, const plan::CpuPlan& plan, ParallelFor parallel_for,
                  std::byte* workspace) {
#ifdef __AVX512VPOPCNTDQ__
  if (!__builtin_cpu_supports("avx512vpopcntdq"))
    return run<InstructionSet::avx2>(args, plan, parallel_for, workspace);
#endif
  const volatile auto kernel = kKernel;
  kernel(args, plan, parallel_for, workspace);
}

}  // namespace
}  // namespace foldnorm::cpu::FOLDNORM_ISA

namespace foldnorm::cpu {

FOLDNORM_DEFINE_CPU_KERNEL(FingerprintScores, if_it_counts<FOLDNORM_ISA::fingerprint_scores>)
FOLDNORM_DEFINE_CPU_KERNEL(FingerprintTopK, if_it_counts<FOLDNORM_ISA::fingerprint_top_k>)
FOLDNORM_DEFINE_CPU_KERNEL(FingerprintsWithin, if_it_counts<FOLDNORM_ISA::fingerprints_within>)

}  // namespace foldnorm::cpu
