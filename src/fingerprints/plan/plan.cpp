#include "fingerprints/plan/plan.h"

#include <bit>
#include <limits>

#include "fingerprints/plan/forced.h"

namespace foldnorm::plan {
namespace {

// Up to here popcount keeps up with memory, and spares the MMA's filter.
constexpr int kMostPopcountQueries = 1;
// More would only shorten the loads of targets, which are hidden already.
constexpr int kMostGroups = 32;
constexpr std::int64_t kMostWorkspaceBytes = 256 << 20;

// An SM's cycles, as on an H100. They only choose between grids.
constexpr double kStartCycles = 3000;
constexpr double kMmaCycles = 1.6;
constexpr double kPopcountCycles = 2;
constexpr double kGroupCycles = 20;  // beside the counting
constexpr double kTileCycles = 100;  // that the other warps do not hide
constexpr double kBytesInCycle = 24;

int table_bytes(int held, bool stores_all) {
  const int pitches =
      stores_all ? 2 * score_pitch(held) : scan_threads(held) / kWarp * table_pitch(held);
  return kGroupQueries * pitches * int{sizeof(float)};
}

double cycles_of(const Scan& scan, const Card& card) {
  const int held = 1 << scan.variant;
  const int warps = scan_threads(held) / kWarp;
  const double parts_of_tile = tile_targets(held) / 8.0 * scan.chunks;
  const double counting = scan.uses_mma ? 2 * kMmaCycles : 4 * kGroupQueries * kPopcountCycles;
  const double for_tile =
      std::max(kTileCycles + scan.groups * (parts_of_tile * counting + kGroupCycles),
               parts_of_tile * 8 * kChunkBytes / kBytesInCycle);
  const int turns = ceil_div(ceil_div(scan.sample_size, tile_targets(held)), scan.pieces * warps);
  const auto waves = ceil_div(std::int64_t{scan.parts} * scan.pieces, card.sms);
  return static_cast<double>(waves) *
         (kStartCycles + scan.shared_bytes / kBytesInCycle + for_tile * turns * warps);
}

Scan make_scan(const FingerprintPairs& pairs, std::int64_t queries, std::int64_t sample_stride,
               const Card& card, const FingerprintForced& forced, bool stores_all = false) {
  const int chunks = ceil_div(pairs.bytes, kChunkBytes);
  const int held = static_cast<int>(std::bit_ceil<unsigned>(chunks));
  Scan scan = {.variant = std::countr_zero<unsigned>(held),
               .uses_mma = card.has_quick_bit_mma &&
                           forced.mma.value_or(queries > kMostPopcountQueries ? 1 : 0) == 1,
               .has_copy_engine = card.overlaps_launches,  // both came with sm_90
               .overlaps_launches = card.overlaps_launches,
               .chunks = held <= 4 ? held : round_up(chunks, 2),
               .sample_stride = static_cast<int>(sample_stride),
               .sample_size = static_cast<int>(pairs.targets.count / sample_stride)};
  if (queries == 0 || scan.sample_size == 0) return scan;
  const int tables = scan.uses_mma ? table_bytes(held, stores_all) : 0;
  const int for_group = kGroupQueries * (scan.chunks * kChunkBytes + kQueryRecordBytes);
  const std::int64_t all_groups = ceil_div(queries, kGroupQueries);
  const int most_groups = static_cast<int>(
      std::min<std::int64_t>({all_groups, kMostGroups, (card.shared_bytes - tables) / for_group}));
  const int most_pieces =
      ceil_div(scan.sample_size, tile_targets(held) * scan_threads(held) / kWarp);

  Scan best = {};
  double least = std::numeric_limits<double>::infinity();
  for (int groups = most_groups; groups > 0; --groups) {
    scan.groups = std::min(forced.groups.value_or(groups), most_groups);
    scan.parts = static_cast<int>(ceil_div(all_groups, scan.groups));
    scan.shared_bytes = tables + scan.groups * for_group;
    for (const int waves : {1, 2, 4, 16}) {
      scan.pieces = std::clamp(forced.pieces.value_or(waves * card.sms / scan.parts), 1,
                               std::min(most_pieces, 65535));
      if (const double cycles = cycles_of(scan, card); cycles < least) {
        least = cycles;
        best = scan;
      }
    }
  }
  require(best.parts > 0, "too little shared memory for fingerprints of this length");
  return best;
}

// From one sample to the next. A round costs two launches, and each candidate a slow step.
std::int64_t sample_growth(std::int64_t queries, std::int64_t k) {
  constexpr std::int64_t kCandidatesWorthRound = 160 << 10;
  constexpr std::int64_t kMostForOneBlock = 1 << 14;  // to select from in about 10 µs
  return std::clamp<std::int64_t>(
      std::min(kCandidatesWorthRound / (queries * k), kMostForOneBlock / (k + 24)), 8, 512);
}

std::string describe_scan(const Scan& scan) {
  return "fingerprints mma=" + std::to_string(scan.uses_mma ? 1 : 0) +
         " chunks=" + std::to_string(scan.chunks) + " groups=" + std::to_string(scan.groups) +
         " pieces=" + std::to_string(scan.pieces);
}

}  // namespace

ScanPlan make_plan(const FingerprintScores& args, const Card& card,
                   const FingerprintForced& forced) {
  return {make_scan(args.pairs, args.pairs.queries.count, 1, card, forced, true)};
}

ScanPlan make_plan(const FingerprintsWithin& args, const Card& card,
                   const FingerprintForced& forced) {
  return {make_scan(args.pairs, args.pairs.queries.count, 1, card, forced)};
}

TopKPlan make_plan(const FingerprintTopK& args, const Card& card, const FingerprintForced& forced) {
  const std::int64_t queries = args.pairs.queries.count;
  const std::int64_t targets = args.pairs.targets.count;
  const std::int64_t growth = forced.growth.value_or(sample_growth(queries, args.k));
  // The candidates are about `growth` times a Gamma(k) variable. It exceeds this with a chance
  // below 1e-13, in any order of the targets, and the result is then still exact.
  const auto margin = static_cast<std::int64_t>(7 * std::sqrt(args.k)) + 24;
  TopKPlan plan;
  plan.capacity = forced.crowded == 1 ? 0 : growth * (args.k + margin);
  plan.capacity = std::min(std::max(plan.capacity, args.k + kSelectThreads), targets);
  plan.sorted = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(
      std::max<std::int64_t>(args.k, std::clamp<std::int64_t>(2 * args.k, 256, kSharedSortRanks))));
  const std::int64_t most =
      kMostWorkspaceBytes / (plan.ranks_for_query() * std::int64_t{sizeof(Rank)});
  plan.batch =
      ceil_div(queries, ceil_div(queries, std::max<std::int64_t>(forced.batch.value_or(most), 1)));

  std::int64_t stride = 1;
  while (targets / stride > plan.capacity) stride *= growth;
  for (; stride > 0; stride /= growth)
    plan.scans.at(plan.rounds++) =
        make_scan(args.pairs, plan.batch, std::min(stride, targets), card, forced);
  return plan;
}

std::string describe(const ScanPlan& plan) { return describe_scan(plan.scan); }

std::string describe(const TopKPlan& plan) {
  return describe_scan(plan.scans.at(plan.rounds - 1)) +
         " samples=" + std::to_string(plan.rounds - 1) +
         " capacity=" + std::to_string(plan.capacity) + " batch=" + std::to_string(plan.batch);
}

}  // namespace foldnorm::plan
