// The plans of rows, columns and the exact order.
#include <gtest/gtest.h>

#include "common/cards.h"
#include "common/random_plans.h"
#include "tanimoto/plan/columns.h"
#include "tanimoto/plan/exact.h"
#include "tanimoto/plan/forced.h"
#include "tanimoto/plan/rows.h"

namespace foldnorm::plan {
namespace {

TEST_F(RandomPlans, AllRowsHaveOneOnEveryCard) {
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const std::int64_t width = up_to_power(chance(0.9) ? 17 : 30) * (chance(0.5) ? 8 : 1);
    const std::int64_t rows = up_to_power(34 - std::log2(static_cast<double>(width)));
    const auto dtype = static_cast<DType>(random() % 3);
    const std::int64_t gap = chance(0.2) ? static_cast<std::int64_t>(random() % 9) : 0;
    const ConstRows x = {&memory[chance(0.8) ? 0 : 4], dtype, width + gap};
    const Rows gradient = {memory.data(), dtype, width};
    for (const Card& card : kCards) {
      for (const TanimotoPlan& plan :
           {make_plan(TanimotoForward{rows, width, x, x}, card, {}),
            make_plan(
                TanimotoBackward{.rows = rows, .width = width, .x = x, .y = x, .grad_x = gradient},
                card, {})}) {
        EXPECT_GE(std::int64_t{plan.piece_width} * plan.geometry.pieces, width);
        EXPECT_LT(std::int64_t{plan.piece_width} * (plan.geometry.pieces - 1), width);
        EXPECT_GE(plan.geometry.row_blocks * plan.geometry.teams, rows);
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

TEST(ExactPlan, FollowsPyTorchOn132Sms) {
  const auto part_for = [](std::int64_t rows, std::int64_t width) {
    const ExactPlan plan = make_plan(ExactTanimotoForward{{rows, width}}, {.sms = 132}, {});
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
