#include <gtest/gtest.h>

#include "common/cards.h"
#include "common/random_plans.h"
#include "loss/plan/forced.h"
#include "loss/plan/plan.h"

namespace foldnorm::plan {
namespace {

// Each segment's packs stay inside the tile's room, and clear of the next segment's.
void expect_disjoint_segments(const TileLayout& layout, int items) {
  ASSERT_EQ((layout.pitch - layout.segment_stride) % kPackBytes, 0);
  ASSERT_LE(layout.bytes + items * layout.item_bytes + layout.slack, layout.packs * kPackBytes);
  for (int phase = 0; phase <= layout.slack; ++phase) {
    int end = 0;
    for (int segment = 0; segment < layout.segments + items * layout.item_segments; ++segment) {
      const int start = (phase + segment * layout.pitch) / kPackBytes * kPackBytes;
      ASSERT_GE(start, end);
      end = start + layout.packs * kPackBytes;
    }
    ASSERT_LE(end, layout.shared_bytes);
  }
}

TEST_F(RandomPlans, EveryLossHasOneOnEveryCard) {
  for (int i = 0; i < 5000 && !HasFailure(); ++i) {
    const int classes = chance(0.05) ? kMaxLossClasses : static_cast<int>(up_to_power(9));
    const std::int64_t positions = up_to_power(24) * (chance(0.5) ? 16 : 1);
    const auto strides = [&] {
      return chance(0.5) ? Strides{classes * positions, positions, 1}
                         : Strides{classes * positions, 1, classes};
    };
    const auto dtype = static_cast<DType>(random() % 3);
    const bool is_labels = chance(0.5);
    const OverlapLoss problem = {
        .samples = up_to_power(26 - std::log2(std::min(positions, std::int64_t{1} << 25)) / 2 - 8),
        .classes = classes,
        .positions = positions,
        .input = {&memory[chance(0.8) ? 0 : 4], dtype, strides()},
        .target = {memory.data(),
                   static_cast<TargetType>(is_labels ? 3 + random() % 7 : random() % 10),
                   is_labels ? Strides{positions, 0, 1} : strides(), is_labels}};
    const OverlapLossBackward backward = {
        .problem = problem, .gradient = {memory.data(), dtype, problem.input.strides}};
    for (const Card& card : kCards) {
      if (classes > 256 && card.shared_bytes < 96 << 10) continue;  // a documented limit
      SCOPED_TRACE(testing::Message()
                   << "problem " << i << ", " << card.shared_bytes << " shared bytes");
      for (const LossPlan& plan :
           {make_plan(OverlapLossForward{problem}, card, {}), make_plan(backward, card, {})}) {
        if (plan.planes) {
          const auto& [geometry, piece_width] = *plan.planes;
          EXPECT_GE(geometry.row_blocks * geometry.teams, problem.samples * classes);
          EXPECT_EQ(geometry.pieces, ceil_div(positions, piece_width));
          continue;
        }
        const LossTiling& tiling = plan.tiling;
        EXPECT_LE(plan.shared_bytes, card.shared_bytes);
        EXPECT_GE(plan.held.classes * tiling.lanes, classes);
        EXPECT_GE(std::int64_t{tiling.tiles} * tiling.tile_positions, positions);
        EXPECT_GE(tiling.pieces, 1);
        EXPECT_LE(tiling.pieces, tiling.tiles);
        if (&card != kCards.data()) continue;
        for (const TileLayout& layout : {tiling.input, tiling.target, tiling.gradient})
          expect_disjoint_segments(layout, static_cast<int>(tiling.tile_positions));
      }
    }
  }
}

}  // namespace
}  // namespace foldnorm::plan
