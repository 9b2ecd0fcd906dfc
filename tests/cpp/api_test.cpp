// The public interface on the CPU, without PyTorch.
#include <algorithm>
#include <thread>

#include "foldnorm/build_info.h"
#include "reference.h"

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

TEST(BuildInfo, NamesAnInstructionSet) { EXPECT_FALSE(build_info().cpu_instruction_set.empty()); }

}  // namespace
}  // namespace foldnorm::testing
