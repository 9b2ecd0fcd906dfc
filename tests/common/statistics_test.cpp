#include "common/statistics.h"

#include <gtest/gtest.h>

#include <limits>

namespace foldnorm {
namespace {

TEST(Moments, MergeIntoThoseOfTheUnion) {
  // {1, 2, 3} and {10, 14}
  const Moments all = merge(Moments{3, 2, 2}, Moments{2, 12, 8});
  EXPECT_EQ(all.count, 5);
  EXPECT_FLOAT_EQ(all.mean, 6);
  EXPECT_FLOAT_EQ(all.squared_deviations, 130);
}

TEST(Moments, HalvesMergeLikeAnyOthers) {
  const Moments a = {4, -1.5F, 3};
  const Moments b = {4, 7.25F, 11};
  EXPECT_FLOAT_EQ(merge_halves(a, b).mean, merge(a, b).mean);
  EXPECT_FLOAT_EQ(merge_halves(a, b).squared_deviations, merge(a, b).squared_deviations);
}

TEST(Moments, TheLargestConstantSurvivesEqualAndEmptyPartners) {
  const Moments constant = {7, std::numeric_limits<float>::max(), 0};
  for (const Moments& all :
       {merge(constant, Moments{}), merge(constant, constant), merge_halves(constant, constant)}) {
    EXPECT_EQ(all.mean, constant.mean);
    EXPECT_EQ(all.squared_deviations, 0);
  }
}

}  // namespace
}  // namespace foldnorm
