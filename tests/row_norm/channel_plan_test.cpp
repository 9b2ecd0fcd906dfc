#include <gtest/gtest.h>

#include "common/images.h"
#include "row_norm/plan/channel_norm.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::plan {
namespace {

TEST(ChannelPlan, EveryProblemWithinTheLimitGetsAValidOne) {
  for_each_image([](const ImageNorm& image) {
    if (image.input.strides[2] != 1) return;
    for (const Card& card : kCards) {
      const int channels = std::min(image.channels, most_norm_channels(card, false));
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
