#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "foldnorm/channel_norm.h"
#include "foldnorm/image_norm.h"

namespace foldnorm {
namespace {

// Two channels of two positions, as planes.
constexpr std::array<float, 4> kImage = {1, 3, 5, 11};
constexpr Strides kPlanes = {4, 2, 1};

class TinyImage : public testing::Test {
 protected:
  template <class Args>
  static void run_on_cpu(const Args& args) {
    std::vector<std::byte> workspace(workspace_bytes(args, {}));
    run(args, {}, workspace);
  }

  static void expect_refusal(const ImageNormForward& args, const std::string& cause) {
    try {
      run_on_cpu(args);
      ADD_FAILURE() << "accepted, though " << cause;
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
  }

  std::array<float, 4> output = {};
  alignas(8) std::array<float, 8> statistics = {};
  ImageNormForward forward = {.problem = {.samples = 1,
                                          .channels = 2,
                                          .positions = 2,
                                          .input = {kImage.data(), DType::float32, kPlanes},
                                          .eps = 0},
                              .output = {output.data(), DType::float32, kPlanes},
                              .statistics = statistics.data()};
};

TEST_F(TinyImage, GroupNormAndTheGradientOfItsWeight) {
  run_on_cpu(forward);
  const float deviation = std::sqrt(14.0F);
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(output[i], (kImage[i] - 5) / deviation, 1e-6);

  const std::array<float, 2> ones = {1, 1};
  std::array<float, 2> by_weight = {};
  run_on_cpu(ImageNormBackward{.problem = forward.problem,
                               .statistics = statistics.data(),
                               .grad_output = {ones.data(), DType::float32, {0, 1, 0}},
                               .grad_weight = {by_weight.data()}});
  EXPECT_NEAR(by_weight[0], -6 / deviation, 1e-6);
  EXPECT_NEAR(by_weight[1], 6 / deviation, 1e-6);
}

TEST_F(TinyImage, TrainingMovesTheRunningVariance) {
  std::array<float, 2> running_var = {1, 1};
  forward.problem.formula = ImageFormula::evo_norm_b2;
  forward.problem.groups = 2;
  forward.running_var = {running_var.data()};
  forward.momentum = 0.5F;
  ASSERT_EQ(statistics_size(forward.problem), std::ssize(statistics));
  run_on_cpu(forward);
  EXPECT_FLOAT_EQ(running_var[0], 1.5F);
  EXPECT_FLOAT_EQ(running_var[1], 9.5F);
}

TEST_F(TinyImage, ChannelNorm) {
  run_on_cpu(ChannelNormForward{.problem = {Norm::layer, 1, 2, 2, forward.problem.input},
                                .eps = 0,
                                .output = forward.output});
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(output[i], i < 2 ? -1 : 1, 1e-6);
}

TEST_F(TinyImage, WrongArgumentsAreNamed) {
  const auto changed = [&](auto change) {
    ImageNormForward args = forward;
    change(args);
    return args;
  };
  expect_refusal(changed([](auto& args) { args.problem.groups = 3; }), "groups is 3");
  expect_refusal(changed([](auto& args) { args.statistics = nullptr; }), "statistics is needed");
  expect_refusal(changed([](auto& args) { args.output.strides = {8, 4, 2}; }), "must be adjacent");
  expect_refusal(changed([](auto& args) { args.problem.v.data = kImage.data(); }), "have no v");
}

}  // namespace
}  // namespace foldnorm
