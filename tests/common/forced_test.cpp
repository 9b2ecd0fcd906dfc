#include <gtest/gtest.h>

#include "common/plan/forced.h"

namespace foldnorm::plan {
namespace {

TEST(Forced, ReadsNamesAndValues) {
  const Forced forced = Forced::parse(" packs=2  threads=128");
  EXPECT_EQ(forced.packs, 2);
  EXPECT_EQ(forced.threads, 128);
  EXPECT_FALSE(forced.teams);
  for (const char* wrong : {"packs", "packs=", "packs=0", "packs=2x", "colour=1"}) {
    EXPECT_THROW(Forced::parse(wrong), std::invalid_argument) << wrong;
  }
}

}  // namespace
}  // namespace foldnorm::plan
