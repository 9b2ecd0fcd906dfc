// From a fingerprint problem and a card to its launches.
//
// A *scan* compares queries with targets. A block keeps some *groups* of 16 queries in shared
// memory. Each of its warps holds a *tile* of targets in registers, meets it with every group, and
// takes the next tile. A *chunk* is the 64 bytes of a fingerprint that four lanes load together.
//
// Top-k scans ever larger samples of the targets, and last all of them. The k-th best of one
// *round* is a bound that only a few *candidates* reach in the next.
#pragma once

#include <algorithm>
#include <array>

#include "common/plan/geometry.h"
#include "fingerprints/formulas.h"

namespace foldnorm::plan {

struct FingerprintForced;

inline constexpr int kChunkBytes = 64;
inline constexpr int kGroupQueries = 16;
inline constexpr int kChunkVariants = 6;  // a kernel holds up to 1, 2, 4 ... 32 chunks of a target
inline constexpr int kQueryRecordBytes = 20;  // its count of bits, its filter and its bound
inline constexpr int kSelectThreads = 512;
inline constexpr int kSharedSortRanks = 4096;  // what the default shared memory has room for

// 64 registers of targets, but at least the 8 of one MMA and at most one for each lane.
constexpr int tile_targets(int held_chunks) { return std::clamp(128 / held_chunks, 8, kWarp); }
constexpr int scan_threads(int held_chunks) { return held_chunks > 16 ? 256 : 512; }
// A warp's counts for one group. The padding spreads an MMA's results over the banks.
constexpr int table_pitch(int held_chunks) { return tile_targets(held_chunks) | 8; }

// The same for a block's scores.
constexpr int score_pitch(int held_chunks) {
  return scan_threads(held_chunks) / kWarp * tile_targets(held_chunks) + 8;
}

struct Scan {
  int variant = 0;  // it holds 2^variant chunks
  bool uses_mma = false;
  bool has_copy_engine = false;  // for bulk copies from shared memory
  bool overlaps_launches = false;
  int chunks = 0;         // that it works through
  int groups = 0;         // in a block
  int sample_stride = 1;  // one target of that many
  int sample_size = 0;
  int parts = 0;   // blocks along the queries
  int pieces = 0;  // and along the targets
  int shared_bytes = 0;
};

struct ScanPlan {
  Scan scan;

  [[nodiscard]] static std::size_t workspace_bytes() { return 0; }
};

struct TopKPlan {
  static constexpr int kMostRounds = 32;

  std::array<Scan, kMostRounds> scans;
  int rounds = 0;
  std::int64_t batch = 0;     // queries that go through the rounds together
  std::int64_t capacity = 0;  // candidates of one query
  std::int64_t sorted = 0;    // the most ranks that are sorted: a power of two, k or more

  [[nodiscard]] bool sorts_on_chip() const { return sorted <= kSharedSortRanks; }
  // Candidates, room to sort, the bound, and the count.
  [[nodiscard]] std::int64_t ranks_for_query() const {
    return capacity + (sorts_on_chip() ? 0 : sorted) + 2;
  }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return batch * ranks_for_query() * sizeof(Rank);
  }
};

ScanPlan make_plan(const FingerprintScores& args, const Card& card,
                   const FingerprintForced& forced);
ScanPlan make_plan(const FingerprintsWithin& args, const Card& card,
                   const FingerprintForced& forced);
TopKPlan make_plan(const FingerprintTopK& args, const Card& card, const FingerprintForced& forced);
std::string describe(const ScanPlan& plan);
std::string describe(const TopKPlan& plan);

}  // namespace foldnorm::plan
