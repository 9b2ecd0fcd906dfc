// Seeded draws for the tests that plan many problems.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace foldnorm::plan {

class RandomPlans : public ::testing::Test {
 protected:
  bool chance(double p) { return std::bernoulli_distribution(p)(random); }
  std::int64_t up_to_power(double power) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, power)(random)));
  }

  std::mt19937 random{0};
};

}  // namespace foldnorm::plan
