#include <gtest/gtest.h>

#include "cards.h"
#include "plan/channel_norm.h"
#include "plan/forced.h"
#include "plan/image_norm.h"

namespace foldnorm::plan {
namespace {

// Calls body(a problem without groups) for many shapes, layouts, dtypes and alignments.
template <class Body>
void for_each_image(Body body) {
  for (const std::int64_t samples : {1, 2, 64, 70'000}) {
    for (const int channels : {1, 3, 32, 96, 320, 510, 800, 2048, 2053, 2560, 70'000}) {
      for (const std::int64_t positions : {1, 3, 49, 64, 196, 3136, 4099, 1 << 20}) {
        if (samples * channels * positions > std::int64_t{1} << 35) continue;
        for (int kind = 0; kind < 8; ++kind) {
          const DType dtype = (kind & 1) != 0 ? DType::float32 : DType::bfloat16;
          const Strides strides = (kind & 2) != 0 ? Strides{channels * positions, 1, channels}
                                                  : Strides{channels * positions, positions, 1};
          SCOPED_TRACE(testing::Message()
                       << samples << "x" << channels << "x" << positions << ", kind " << kind);
          body(ImageNorm{.samples = samples,
                         .channels = channels,
                         .positions = positions,
                         .input = {memory.data() + (kind & 4), dtype, strides}});
        }
      }
    }
  }
}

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

TEST(ChannelPlan, EveryProblemWithinTheLimitGetsAValidOne) {
  for_each_image([](const ImageNorm& image) {
    if (image.input.strides[2] != 1) return;
    for (const Card& card : kCards) {
      const int channels = std::min(image.channels, most_norm_channels(card));
      const ChannelNorm problem = {Norm::layer, image.samples, channels, image.positions,
                                   image.input};
      const Volume result = {memory.data(), image.input.dtype, image.input.strides};
      const ChannelNormBackward backward = {.problem = problem,
                                            .grad_output = image.input,
                                            .grad_input = result,
                                            .grad_weight = {memory.data()}};
      for (const ChannelPlan& plan :
           {make_plan(ChannelNormForward{.problem = problem, .output = result}, card, {}),
            make_plan(backward, card, {})}) {
        EXPECT_LE(plan.shared_bytes, card.shared_bytes);
        EXPECT_LE(plan.threads, kMaxChannelThreads);
        EXPECT_EQ(plan.tiling.slots * plan.run, plan.tiling.tile_positions);
      }
    }
  });
}

}  // namespace
}  // namespace foldnorm::plan
