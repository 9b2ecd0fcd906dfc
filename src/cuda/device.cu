// Facts about each card, and the one place that launches kernels.
#include <array>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace foldnorm::cuda {
namespace {

constexpr int kMaxDevices = 64;  // the bits of a kernel's `prepared` mask
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kPortableCluster = 8;

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) static_cast<void>(cudaSetDevice(previous_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

__global__ void probe() {}

void raise_limits(const void* kernel, int shared_bytes, bool clusters) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising a kernel's shared memory");
  if (clusters) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
}

cudaLaunchAttribute cluster_attribute(dim3 size) {
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {size.x, size.y, size.z};
  return attribute;
}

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

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string("foldnorm: CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status));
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

void launch(const void* kernel, std::atomic<std::uint64_t>& prepared, const Launch& shape,
            const Context& context, void** arguments) {
  const DeviceGuard guard(context.cuda_device);
  const unsigned cluster = shape.cluster.x * shape.cluster.y;
  const std::uint64_t device_bit = std::uint64_t{1} << context.cuda_device;
  if ((shape.shared_bytes > kDefaultSharedBytes || cluster > kPortableCluster) &&
      (prepared.load() & device_bit) == 0) {
    const plan::Card& facts = card(context.cuda_device);
    raise_limits(kernel, facts.shared_bytes, facts.max_cluster > kPortableCluster);
    prepared |= device_bit;
  }

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  if (cluster > 1) attributes[count++] = cluster_attribute(shape.cluster);
  if (shape.overlaps) {
    attributes[count] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.all_at_once) {
    attributes[count] = {.id = cudaLaunchAttributeCooperative};
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config = {shape.grid,
                                     shape.block,
                                     static_cast<std::size_t>(shape.shared_bytes),
                                     static_cast<cudaStream_t>(context.stream),
                                     attributes,
                                     count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace foldnorm::cuda
