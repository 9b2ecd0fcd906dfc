// The public interface on the CPU, without PyTorch.
#include <algorithm>
#include <thread>

#include "common/reference.h"
#include "foldnorm/build_info.h"

namespace foldnorm::testing {
namespace {

class HostBuffer {
 public:
  explicit HostBuffer(std::vector<float> values) : values_(std::move(values)) {}
  float* data() { return values_.data(); }
  [[nodiscard]] const std::vector<float>& read() const { return values_; }

 private:
  std::vector<float> values_;
};

void on_three_threads(std::int64_t count,
                      const std::function<void(std::int64_t, std::int64_t)>& body) {
  std::vector<std::jthread> threads;
  for (std::int64_t begin = 0, step = (count + 2) / 3; begin < count; begin += step) {
    threads.emplace_back(body, begin, std::min(begin + step, count));
  }
}

TEST(Cpu, MatchesTheFormulasOnOneThread) { check_operators<HostBuffer>({}); }

TEST(Cpu, MatchesTheFormulasOnTheCallersThreads) {
  check_operators<HostBuffer>({.parallel_for = on_three_threads});
}

class WrongUse : public ::testing::Test {
 protected:
  void expect_refused(const std::string& cause) {
    try {
      run(args, {});
      ADD_FAILURE() << "nothing was thrown";
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
    EXPECT_TRUE(std::ranges::all_of(output, [](float value) { return value == 7; }));
  }

  static constexpr std::int64_t kWidth = 1 << 17;
  std::vector<float> input = random_floats(2 * kWidth, 0);
  std::vector<float> output = std::vector<float>(input.size(), 7);
  RowNormForward args = {.rows = 2,
                         .width = kWidth,
                         .input = {input.data(), DType::float32, kWidth},
                         .output = {output.data(), DType::float32, kWidth}};
};

TEST_F(WrongUse, NoWorkspace) { expect_refused("the workspace has 0 bytes"); }

TEST_F(WrongUse, NegativeRows) {
  args.rows = -1;
  expect_refused("must not be negative");
}

TEST_F(WrongUse, NoInput) {
  args.input.data = nullptr;
  expect_refused("input is needed");
}

TEST_F(WrongUse, AResidualWithoutItsSum) {
  args.residual = args.input;
  expect_refused("sum is needed");
}

TEST_F(WrongUse, OverlappingOutputRows) {
  args.output.stride = 0;
  expect_refused("the rows of output overlap");
}

TEST_F(WrongUse, AMisalignedElement) {
  args.weight.data = reinterpret_cast<char*>(input.data()) + 1;
  expect_refused("weight is not aligned");
}

TEST_F(WrongUse, ACudaDeviceThatIsNotThere) {
  EXPECT_THROW(run(args, {.cuda_device = 63}), std::runtime_error);
}

TEST(Cpu, RefusesWhatALossCannotServe) {
  const std::vector<float> logits(8, 0);
  const std::vector<std::int64_t> labels = {0, 1, 2, 0};
  float loss = 7;
  const auto expect_refused = [&](auto change, const std::string& cause) {
    OverlapLossForward args = {{.samples = 1,
                                .classes = 2,
                                .positions = 4,
                                .input = {logits.data(), DType::float32, {8, 4, 1}},
                                .target = {labels.data(), TargetType::int64, {4, 0, 1}}},
                               &loss};
    change(args.problem);
    try {
      run_with_workspace<HostBuffer>(args, {});
      ADD_FAILURE() << "nothing was thrown";
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
    EXPECT_EQ(loss, 7);
  };
  expect_refused([](OverlapLoss&) {}, "the label 2 in sample 0");
  expect_refused([](OverlapLoss& problem) { problem.classes = 513; }, "from 1 to 512");
  expect_refused([](OverlapLoss& problem) { problem.input.strides[2] = 2; }, "must be adjacent");
  expect_refused([](OverlapLoss& problem) { problem.input.strides[0] = -8; }, "negative stride");
  expect_refused([](OverlapLoss& problem) { problem.target.type = TargetType::float16; },
                 "integers or float32s");
  expect_refused([](OverlapLoss& problem) { problem.cross_entropy.is_added = true; },
                 "needs a Dice overlap");
  expect_refused([](OverlapLoss& problem) { problem.overlap = Overlap::plain_sums; }, "no score");
}

TEST(Cpu, HasNoExactTanimoto) {
  float value = 1;
  const ConstRows row = {&value, DType::float32, 1};
  EXPECT_THROW(run(ExactTanimotoForward{{1, 1, row, row, 0, &value}}, {}), std::invalid_argument);
}

TEST(BuildInfo, NamesAnInstructionSet) { EXPECT_FALSE(build_info().cpu_instruction_set.empty()); }

}  // namespace
}  // namespace foldnorm::testing
