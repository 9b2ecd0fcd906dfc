#include "common/cuda/advice.h"

#include <gtest/gtest.h>

namespace foldnorm::cuda {
namespace {

TEST(Advice, ADriverOfCuda12CanTakeAnotherBuild) {
  EXPECT_EQ(advice_for_driver(12020, 13000),
            "foldnorm was built with CUDA 13.0, and the NVIDIA driver is for CUDA 12.2. Update it "
            "to 580 or newer, or install foldnorm's wheel, or build foldnorm with the nvcc of CUDA "
            "12.");
}

TEST(Advice, AnOlderDriverMustGo) {
  EXPECT_TRUE(advice_for_driver(11040, 12080).ends_with("11.4. Update it to 525 or newer."));
  EXPECT_TRUE(advice_for_driver(11040, 13000).ends_with("11.4. Update it to 580 or newer."));
}

TEST(Advice, ACardIsBuiltForUnlessItIsTooOld) {
  EXPECT_TRUE(advice_for_card("T4", 75, "80-real,90").ends_with("TORCH_CUDA_ARCH_LIST=7.5."));
  EXPECT_TRUE(advice_for_card("V100", 70, "80-real,90").ends_with("own layers on this card."));
}

}  // namespace
}  // namespace foldnorm::cuda
