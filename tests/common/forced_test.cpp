#include "common/plan/forced.h"

#include <gtest/gtest.h>

namespace foldnorm::plan {
namespace {

struct Table : Forced {
  using Forced::Forced;

  Choice packs = take("packs", 1, 32);
  Choice pack = flag("pack");
};

TEST(Forced, ReadsNamesAndValues) {
  const Table forced(" packs=2  sms=8");
  EXPECT_NO_THROW(forced.refuse_unknown_words());
  EXPECT_EQ(forced.packs, 2);
  EXPECT_FALSE(forced.pack);
  EXPECT_FALSE(forced.leaves_all_free());
  EXPECT_EQ(forced.restrict({.sms = 132}).sms, 8);
}

TEST(Forced, ALesserCardLeavesThePlanFree) { EXPECT_TRUE(Table("hopper=0").leaves_all_free()); }

TEST(Forced, RefusesWhatItsTableLacks) {
  for (const char* wrong : {"packs", "packs=", "packs=0", "packs=2x", "pack=2", "threads=64"}) {
    EXPECT_THROW(Table(wrong).refuse_unknown_words(), std::invalid_argument) << wrong;
  }
}

}  // namespace
}  // namespace foldnorm::plan
