#include "fingerprints/plan/cpu.h"
#include "foldnorm/fingerprints.h"

namespace foldnorm::plan {
namespace {

// Slabs of queries, and pieces of at least `least` targets.
CpuPlan share_pairs(const FingerprintPairs& pairs, std::int64_t least,
                    int most_queries = kCpuMostQueries) {
  const int fitting =
      kCpuQueryBytes / (ceil_div(pairs.bytes, 4) * 4) / kCpuQueryLanes * kCpuQueryLanes;
  CpuPlan plan = {.slab_rows = std::min(fitting, most_queries)};
  plan.slabs = ceil_div(pairs.queries.count, plan.slab_rows);
  plan.pieces =
      std::clamp<std::int64_t>(pairs.targets.count / least, 1,
                               ceil_div(kEnoughTasks, std::max<std::int64_t>(plan.slabs, 1)));
  return plan;
}

// Setting up a slab takes about as long as a few dozen targets.
constexpr std::int64_t kLeastTargets = 1024;

}  // namespace

// Few queries, since each is a stream of stores.
template <>
CpuPlan make_cpu_plan(const FingerprintScores& args) {
  return share_pairs(args.pairs, kLeastTargets, kCpuQueryLanes);
}

// Each piece finds its own k best, and rules little out until it has seen many times that many.
template <>
CpuPlan make_cpu_plan(const FingerprintTopK& args) {
  // Where the queries give several tasks already, longer pieces leave enough.
  const auto blocks =
      std::clamp<std::int64_t>(args.pairs.queries.count / kCpuMostQueries * 2, 1, 4);
  CpuPlan plan = share_pairs(args.pairs, std::max(8 * kLeastTargets * blocks, 256 * args.k));
  if (plan.pieces > 1)
    plan.partials_bytes = args.pairs.queries.count * plan.pieces * args.k * sizeof(std::uint64_t);
  return plan;
}

template <>
CpuPlan make_cpu_plan(const FingerprintsWithin& args) {
  return share_pairs(args.pairs, kLeastTargets);
}

}  // namespace foldnorm::plan
