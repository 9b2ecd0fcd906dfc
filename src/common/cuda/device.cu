// Facts about each card and its streams.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/cuda/advice.h"
#include "common/cuda/launch.cuh"
#include "foldnorm/build_info.h"

namespace foldnorm::cuda {
namespace {

__global__ void probe() {}

void count_clusters(plan::Card& card) {
  raise_limits(reinterpret_cast<const void*>(probe), card.shared_bytes, true);
  for (int size = 2; size <= plan::kMaxCluster; ++size) {
    cudaLaunchAttribute attribute = cluster_attribute(size);
    // All the shared memory, so that a block has its SM to itself.
    const cudaLaunchConfig_t config = {
        dim3(size), dim3(plan::kWarp), static_cast<std::size_t>(card.shared_bytes),
        nullptr,    &attribute,        1};
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, probe, &config) != cudaSuccess || clusters == 0) {
      static_cast<void>(cudaGetLastError());  // a size that is refused is an answer, not a fault
      return;
    }
    card.resident_clusters[size] = clusters;
    card.max_cluster = size;
  }
}

void check_kernels_load(int device) {
  cudaFuncAttributes ignored = {};
  const cudaError_t status = cudaFuncGetAttributes(&ignored, probe);
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction &&
      status != cudaErrorUnsupportedPtxVersion && status != cudaErrorJitCompilerNotFound &&
      status != cudaErrorJitCompilationDisabled) {
    return;
  }
  static_cast<void>(cudaGetLastError());
  cudaDeviceProp card = {};
  check(cudaGetDeviceProperties(&card, device), "reading the card's properties");
  throw std::runtime_error(
      advice_for_card(card.name, card.major * 10 + card.minor, build_info().cuda_architectures));
}

plan::Card read_card(int device) {
  const DeviceGuard guard(device);
  check_kernels_load(device);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the card's properties");
    return value;
  };
  const int architecture = architecture_of(reinterpret_cast<const void*>(probe), device);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  plan::Card card = {.sms = attribute(cudaDevAttrMultiProcessorCount),
                     .resident_threads = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
                     .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                     .cache_bytes = attribute(cudaDevAttrL2CacheSize),
                     .runs_grid_at_once = attribute(cudaDevAttrCooperativeLaunch) != 0,
                     .overlaps_launches = true,
                     .has_quick_bit_mma = major <= 9,
                     .has_bfloat16_mma = major >= 8};
  card.resident_clusters[1] = card.sms;
  if (architecture >= 90 && attribute(cudaDevAttrClusterLaunch) != 0) count_clusters(card);
  return plan::for_architecture(card, architecture);
}

// Null in a driver that is older than the function. The runtime has loaded the driver by now.
template <class Function>
Function* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver != nullptr ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

// Those of the stream's green context, or 0 if it has none.
int green_sms(const Context& context) {
  static auto* const context_of =
      driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  static auto* const resource_of =
      driver_function<decltype(cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
  CUgreenCtx green = nullptr;
  // It fails in a thread that has no context yet, whose launch then gets the whole card's.
  if (context_of == nullptr ||
      context_of(static_cast<CUstream>(context.stream), &green) != CUDA_SUCCESS ||
      green == nullptr) {
    return 0;
  }
  CUdevResource resource = {};
  if (resource_of(green, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS)
    throw std::runtime_error("foldnorm: CUDA failed while reading a green context's resources");
  return static_cast<int>(resource.sm.smCount);
}

int current_device() {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    static_cast<void>(cudaDriverGetVersion(&driver));
    throw std::runtime_error(advice_for_driver(driver, CUDART_VERSION));
  }
  check(status, "finding the current device");
  return device;
}

}  // namespace

DeviceGuard::DeviceGuard(int device) {
  const int current = current_device();
  static auto* const get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get_context(&context);
  if (context != nullptr && current == device) return;
  check(cudaSetDevice(device), "selecting the device");
  previous_ = context;
  // A thread without a context is on device 0 already, and cuBLAS warns if it stays without.
  has_switched_ = context != nullptr || device != 0;
}

void DeviceGuard::restore() const {
  static auto* const set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set_context(static_cast<CUcontext>(previous_));
}

const plan::Card& card(int device) {
  static std::array<plan::Card, kMaxDevices> cards;
  static std::array<std::atomic<bool>, kMaxDevices> known;
  static std::mutex reading;
  if (device >= kMaxDevices) {
    throw std::invalid_argument("foldnorm: cuda_device is " + std::to_string(device) +
                                ", and must be below " + std::to_string(kMaxDevices));
  }
  if (!known[device].load(std::memory_order_acquire)) {
    const std::lock_guard lock(reading);
    if (!known[device]) cards[device] = read_card(device);
    known[device].store(true, std::memory_order_release);
  }
  return cards[device];
}

plan::Card usable_card(const Context& context) {
  const plan::Card& whole = card(context.cuda_device);
  const int sms = green_sms(context);
  if (sms == 0) return whole;
  plan::Card part = plan::part_of(whole, sms);
  part.runs_grid_at_once = false;  // other contexts may hold some of the same SMs
  return part;
}

bool is_capturing(const Context& context) {
  const DeviceGuard guard(context.cuda_device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status),
        "asking whether the stream is captured");
  return status != cudaStreamCaptureStatusNone;
}

void clear(void* memory, std::size_t bytes, const Context& context) {
  const DeviceGuard guard(context.cuda_device);
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(context.stream)),
        "clearing the workspace");
}

}  // namespace foldnorm::cuda
