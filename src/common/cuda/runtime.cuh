// The one place that launches kernels. It is inline, since a kernel must be launched by the copy of
// CUDA's runtime that its own library is linked with.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "common/cuda/device.h"

namespace foldnorm::cuda {

inline constexpr int kDefaultSharedBytes = 48 << 10;

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string("foldnorm: CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status));
}

// That which the kernel's loaded code was written for, such as 86.
inline int architecture_of(const void* kernel, int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes compiled = {};
  check(cudaFuncGetAttributes(&compiled, kernel),
        "loading the kernels (if they were built for another card, build them again here)");
  return compiled.ptxVersion;
}

inline void raise_limits(const void* kernel, int shared_bytes, bool clusters) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising a kernel's shared memory");
  if (clusters) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
}

inline cudaLaunchAttribute cluster_attribute(dim3 size) {
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {size.x, size.y, size.z};
  return attribute;
}

struct Launch {
  dim3 grid;
  dim3 block;
  dim3 cluster = {1, 1, 1};
  int shared_bytes = 0;
  // Starts while the stream's previous kernel still runs, so the kernel must
  // await_previous_kernel(). If that one is the caller's, no access to memory may come first.
  bool overlaps = false;
  bool all_at_once = false;  // a cooperative launch, for blocks that wait for each other
};

// `prepared` has a bit for each device on which the kernel's limits have been raised.
inline void launch(const void* kernel, std::atomic<std::uint64_t>& prepared, const Launch& shape,
                   const Context& context, void** arguments) {
  const DeviceGuard guard(context.cuda_device);
  const unsigned cluster = shape.cluster.x * shape.cluster.y;
  const std::uint64_t device_bit = std::uint64_t{1} << context.cuda_device;
  if ((shape.shared_bytes > kDefaultSharedBytes || cluster > plan::kPortableCluster) &&
      (prepared.load() & device_bit) == 0) {
    const plan::Card& facts = card(context.cuda_device);
    raise_limits(kernel, facts.shared_bytes, facts.max_cluster > plan::kPortableCluster);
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
