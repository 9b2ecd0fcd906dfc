#include <gtest/gtest.h>

#include "common/cards.h"
#include "fingerprints/plan/forced.h"
#include "fingerprints/plan/plan.h"

namespace foldnorm::plan {
namespace {

FingerprintPairs pairs_of(int bytes, std::int64_t queries, std::int64_t targets) {
  return {bytes, {memory.data(), queries, bytes}, {memory.data(), targets, bytes}};
}

void expect_valid(const Scan& scan, const FingerprintPairs& pairs, std::int64_t queries,
                  const Card& card) {
  EXPECT_LE(scan.shared_bytes, card.shared_bytes);
  EXPECT_GE(scan.chunks * kChunkBytes, pairs.bytes);
  EXPECT_LE(scan.chunks, 1 << scan.variant);
  EXPECT_GE(std::int64_t{scan.parts} * scan.groups * kGroupQueries, queries);
  EXPECT_LE(std::int64_t{scan.sample_size} * scan.sample_stride, pairs.targets.count);
  EXPECT_TRUE(card.has_quick_bit_mma || !scan.uses_mma);
}

TEST(FingerprintPlan, EveryProblemGetsAValidOne) {
  for (const Card& card : kCards) {
    for (const int bytes : {1, 21, 64, 65, 256, 257, 1025, kMaxFingerprintBytes}) {
      for (const std::int64_t queries : {1, 17, 1024, 3'000'000}) {
        for (const std::int64_t targets : {1, 600, 2'400'000, std::numeric_limits<int>::max()}) {
          SCOPED_TRACE(testing::Message() << bytes << " bytes, " << queries << " x " << targets);
          const FingerprintPairs pairs = pairs_of(bytes, queries, targets);
          expect_valid(make_plan(FingerprintScores{pairs}, card, {}).scan, pairs, queries, card);
          for (const std::int64_t wanted : {1, 10, 1024, 100'000}) {
            const std::int64_t k = std::min(wanted, targets);
            const TopKPlan plan = make_plan(FingerprintTopK{pairs, k}, card, {});
            for (int i = 0; i < plan.rounds; ++i)
              expect_valid(plan.scans.at(i), pairs, plan.batch, card);
            EXPECT_GE(plan.scans[0].sample_size, k);
            EXPECT_LE(plan.scans[0].sample_size, plan.capacity);
            EXPECT_EQ(plan.scans.at(plan.rounds - 1).sample_size, targets);
            EXPECT_GE(plan.sorted, k);
            EXPECT_LE(plan.workspace_bytes(), 256U << 20);
          }
        }
      }
    }
  }
}

TEST(Fingerprints, TheFilterKeepsEveryPairThatReachesItsScore) {
  for (int either = 1; either <= 8 * kMaxFingerprintBytes; either += 1 + either / 500) {
    for (int common = 0; common <= either; ++common) {
      const float share = TanimotoMetric::least_share(score_of(BitCounts{common, either}, 0));
      ASSERT_GE(static_cast<float>(common), share * static_cast<float>(common + either));
    }
  }
}

TEST(Fingerprints, TverskysFilterDoesToo) {
  const auto next = [](int bits) { return bits + 1 + bits / 3; };
  for (const BitWeights weights : {BitWeights{2, 1, 1}, BitWeights{10, 7, 3}, BitWeights{1, 1, 0},
                                   BitWeights{1, 0, 1e-6}, BitWeights{1, 1e6, 0.3}}) {
    const TverskyMetric metric(weights);
    for (int query = 0; query <= 8 * kMaxFingerprintBytes; query = next(query)) {
      for (int target = 0; target <= 8 * kMaxFingerprintBytes; target = next(target)) {
        for (int common = 0; common <= std::min(query, target); ++common) {
          const float share = metric.least_share(score_of(metric.counts(common, query, target), 1));
          ASSERT_GE(static_cast<float>(common),
                    share * (metric.query_part(query) + metric.target_part(target)));
        }
      }
    }
  }
}

TEST(Fingerprints, WrongArgumentsAreRefused) {
  float score = 0;
  std::int64_t index = 0;
  EXPECT_THROW(run(FingerprintScores{pairs_of(0, 1, 1), &score}, {}), std::invalid_argument);
  EXPECT_THROW(run(FingerprintScores{pairs_of(1, 1, 1)}, {}), std::invalid_argument);
  EXPECT_THROW(run(FingerprintTopK{pairs_of(1, 1, 1), 2, &score, &index}, {}),
               std::invalid_argument);
  EXPECT_THROW(run(FingerprintsWithin{pairs_of(1, 1, 1), 1.5, 0, nullptr, nullptr, &index}, {}),
               std::invalid_argument);
}

}  // namespace
}  // namespace foldnorm::plan
