// What to tell someone whose driver or card cannot run this build.
#pragma once

#include <string>
#include <string_view>

namespace foldnorm::cuda {

inline constexpr int kOldestArchitecture = 75;

// Versions are in CUDA's notation, such as 12080. `driver` is 0 if there is none.
inline std::string advice_for_driver(int driver, int runtime) {
  const auto dotted = [](int version) {
    return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  if (driver == 0) {
    return "foldnorm found no NVIDIA driver. Install one, or start the container with its GPUs, or "
           "keep the data on the CPU.";
  }
  // Machine code runs on any driver of the toolkit's major version.
  const int major = runtime / 1000;
  return "foldnorm was built with CUDA " + dotted(runtime) +
         ", and the NVIDIA driver is for CUDA " + dotted(driver) + ". Update it to " +
         (major == 12 ? "525" : "580") + " or newer" +
         (major > 12 && driver >= 12000
              ? ", or install foldnorm's wheel, or build foldnorm with the nvcc of CUDA 12."
              : ".");
}

// `architecture` is the card's, such as 86.
inline std::string advice_for_card(std::string_view name, int architecture,
                                   std::string_view built_for) {
  const std::string capability =
      std::to_string(architecture / 10) + "." + std::to_string(architecture % 10);
  const std::string start =
      "foldnorm has no kernels for " + std::string(name) + ", of compute capability " + capability;
  if (architecture < kOldestArchitecture)
    return start + ". It needs 7.5 or newer: use PyTorch's own layers on this card.";
  return start + ", that this driver can load: it was built for " + std::string(built_for) +
         ". Install it from source on this machine, or with TORCH_CUDA_ARCH_LIST=" + capability +
         ".";
}

}  // namespace foldnorm::cuda
