// Facts about each card and its streams.
#include <array>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace foldnorm::cuda {
namespace {

constexpr int kMaxDevices = 64;  // the bits of a kernel's `prepared` mask

__global__ void probe() {}

void count_clusters(plan::Card& card) {
  raise_limits(reinterpret_cast<const void*>(probe), card.shared_bytes, true);
  for (int size = 2; size <= plan::kMaxCluster; ++size) {
    cudaLaunchAttribute attribute = cluster_attribute(size);
    // All the shared memory, so that a block has its multiprocessor to itself.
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

plan::Card read_card(int device) {
  const DeviceGuard guard(device);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the card's properties");
    return value;
  };
  cudaFuncAttributes compiled = {};
  check(cudaFuncGetAttributes(&compiled, probe),
        "loading the kernels (if they were built for another card, reinstall foldnorm here)");

  plan::Card card = {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                     .resident_threads = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
                     .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                     .cache_bytes = attribute(cudaDevAttrL2CacheSize),
                     .runs_grid_at_once = attribute(cudaDevAttrCooperativeLaunch) != 0};
  card.resident_clusters[1] = card.multiprocessors;
  // The code decides, not the card: PTX for an older one has none of these instructions.
  card.has_quick_bit_mma =
      compiled.ptxVersion >= 80 && attribute(cudaDevAttrComputeCapabilityMajor) <= 9;
  if (compiled.ptxVersion >= 90) {
    card.overlaps_launches = true;
    if (attribute(cudaDevAttrClusterLaunch) != 0) count_clusters(card);
  }
  return card;
}

}  // namespace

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
