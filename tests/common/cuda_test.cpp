// The public interface on a GPU, without PyTorch.
#include <cuda_runtime_api.h>

#include "common/reference.h"

namespace foldnorm::testing {
namespace {

class DeviceBuffer {
 public:
  explicit DeviceBuffer(const std::vector<float>& values) : count_(values.size()) {
    EXPECT_EQ(cudaMalloc(&data_, count_ * sizeof(float)), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(data_, values.data(), count_ * sizeof(float), cudaMemcpyDefault),
              cudaSuccess);
  }
  ~DeviceBuffer() { cudaFree(data_); }
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;

  float* data() { return static_cast<float*>(data_); }

  [[nodiscard]] std::vector<float> read() const {
    std::vector<float> values(count_);
    EXPECT_EQ(cudaMemcpy(values.data(), data_, count_ * sizeof(float), cudaMemcpyDefault),
              cudaSuccess);
    return values;
  }

 private:
  std::size_t count_;
  void* data_ = nullptr;
};

class Cuda : public ::testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(Cuda, MatchesTheFormulas) { check_operators<DeviceBuffer>({.cuda_device = 0}); }

TEST_F(Cuda, MatchesTheFormulasWithoutClusters) {
  check_operators<DeviceBuffer>({.cuda_device = 0, .forced_plan = "hopper=0"});
}

TEST(WithoutDriver, ACallSaysSo) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver != 0) GTEST_SKIP() << "has a driver";
  try {
    static_cast<void>(is_capturing({.cuda_device = 0}));
    ADD_FAILURE() << "it did not throw";
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("foldnorm found no NVIDIA driver"));
  }
}

}  // namespace
}  // namespace foldnorm::testing
