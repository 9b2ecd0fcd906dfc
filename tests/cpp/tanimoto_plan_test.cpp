// The plans of tiles, losses, columns and the exact order.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "cards.h"
#include "plan/column_tanimoto.h"
#include "plan/exact_tanimoto.h"
#include "plan/forced.h"
#include "plan/overlap_loss.h"

namespace foldnorm::plan {
namespace {

class RandomPlans : public ::testing::Test {
 protected:
  bool chance(double p) { return std::bernoulli_distribution(p)(random); }
  std::int64_t up_to_power(double power) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, power)(random)));
  }

  std::mt19937 random{0};
};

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

TEST_F(RandomPlans, AllColumnsHaveOneOnEveryCard) {
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const std::int64_t width = up_to_power(20);
    const std::int64_t length = up_to_power(30 - std::log2(width));
    const std::int64_t batches = up_to_power(32 - std::log2(width * length));
    const ConstVolume volume = {memory.data(), DType::bfloat16, {length * width, width, 1}};
    for (const Card& card : kCards) {
      for (const ColumnPlan& plan :
           {make_plan(ColumnTanimotoForward{batches, length, width, volume, volume}, card, {}),
            make_plan(ColumnTanimotoBackward{batches, length, width, volume, volume}, card, {})}) {
        const ColumnGrid& grid = plan.grid;
        EXPECT_EQ(grid.runs * plan.run, batches * width * grid.together);
        EXPECT_GE(grid.piece_length * grid.pieces * grid.together, length);
        EXPECT_LE(grid.piece_length, 256 * plan.depth) << "additions to one accumulator";
        EXPECT_LE(plan.workspace_bytes(), std::max<std::int64_t>(batches * length * width, 1 << 20))
            << describe(plan);
      }
    }
  }
}

TEST(ExactPlan, FollowsPyTorchOn132Multiprocessors) {
  const auto part_for = [](std::int64_t rows, std::int64_t width) {
    const ExactPlan plan =
        make_plan(ExactTanimotoForward{{rows, width}}, {.multiprocessors = 132}, {});
    return std::tuple(plan.parts[0].lanes, plan.parts[0].lines, plan.parts[0].blocks);
  };
  EXPECT_EQ(part_for(32, 200'704), std::tuple(32, 16, 17));
  EXPECT_EQ(part_for(32, 8160), std::tuple(32, 1, 1));
  EXPECT_EQ(part_for(3, 100), std::tuple(64, 1, 1));
}

TEST_F(RandomPlans, ExactPartsCoverTheMatrixInOrder) {
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const std::int64_t width = up_to_power(33);
    const std::int64_t rows = up_to_power(34 - std::log2(width));
    std::int64_t covered = 0;
    for (const ExactPart& part :
         make_plan(ExactTanimotoForward{{rows, width}}, kCards[0], {}).parts) {
      EXPECT_EQ(part.first_row * width + part.first_column, covered);
      EXPECT_LE(part.lines, kMaxExactLines);
      EXPECT_TRUE(part.in_vectors || (part.lines == 1 && part.width <= 4 * part.lanes));
      covered += std::int64_t{part.rows} * part.width;
    }
    EXPECT_EQ(covered, rows * width);
  }
}

}  // namespace
}  // namespace foldnorm::plan
