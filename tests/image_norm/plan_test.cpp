#include <gtest/gtest.h>

#include "common/images.h"
#include "image_norm/plan/forced.h"
#include "image_norm/plan/plan.h"

namespace foldnorm::plan {
namespace {

void expect_valid(const ImagePlan& plan, const ImageNorm& problem, const Card& card) {
  if (plan.small) {
    const SmallImage& small = *plan.small;
    EXPECT_EQ(small.by_instance.count * problem.groups, problem.samples * problem.channels);
    EXPECT_EQ(plan.workspace_bytes(), 0);
  }
  if (plan.rows) {
    const Geometry& geometry = plan.rows->geometry;
    const int piece = geometry.packs * geometry.threads * pack_elements(problem.input.dtype);
    EXPECT_LE(geometry.packs, kGroupRowPacks);
    EXPECT_GE(piece * geometry.pieces, plan.rows->width);
    EXPECT_LT(piece * (geometry.pieces - 1), plan.rows->width);
    EXPECT_EQ(std::int64_t{plan.rows->width} * problem.groups,
              problem.channels * problem.positions);
  }
  for (const auto& pass : {plan.first, plan.map}) {
    if (!pass) continue;
    const ImageTiling& tiling = pass->tiling;
    EXPECT_LE(pass->shared_bytes, card.shared_bytes);
    EXPECT_LE(tiling.piece_tiles, 64) << "a thread's float32 sums would lose accuracy";
    EXPECT_LE(pass->cluster, card.max_cluster);
    EXPECT_EQ(tiling.slots * kGrains[pass->grain].channels * tiling.layers, problem.channels);
    EXPECT_EQ(std::int64_t{tiling.tiles - 1} * tiling.tile_positions + tiling.last_positions,
              problem.positions);
    EXPECT_GE(std::int64_t{tiling.pieces} * tiling.piece_tiles, tiling.tiles);
    EXPECT_LT(std::int64_t{tiling.pieces - 1} * tiling.piece_tiles, tiling.tiles);
  }
}

TEST(ImagePlan, EveryProblemGetsAValidOne) {
  for_each_image([](ImageNorm problem) {
    const Volume result = {memory.data(), problem.input.dtype, problem.input.strides};
    const ConstVolume incoming = {memory.data(), DType::float32, problem.input.strides};
    for (const int groups : {1, 32, problem.channels, 0}) {
      if (groups != 0 && problem.channels % groups != 0) continue;
      problem.groups = groups == 0 ? problem.channels : groups;
      problem.formula = groups == 0 ? ImageFormula::evo_norm_b0 : ImageFormula::group_norm;
      const ImageNormForward forward = {problem, result};
      const ImageNormBackward backward = {problem, nullptr, incoming, result, {memory.data()}};
      for (const Card& card : kCards) {
        ASSERT_NO_THROW(expect_valid(make_plan(forward, card, {}), problem, card)) << groups;
        ASSERT_NO_THROW(expect_valid(make_plan(backward, card, {}), problem, card)) << groups;
      }
    }
  });
}

}  // namespace
}  // namespace foldnorm::plan
