// Stands in for the CUDA code in a CPU-only build.
#include <stdexcept>

#include "common/cuda/device.h"
#include "foldnorm/build_info.h"

namespace foldnorm::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "foldnorm cannot work on a CUDA device, since this build is CPU-only: " +
      std::string(build_info().why_no_cuda) +
      ". Build it again with nvcc and the GPU at hand, or keep the data on the CPU.");
}

}  // namespace

const plan::Card& card(int /*device*/) { refuse(); }
plan::Card usable_card(const Context&) { refuse(); }
bool is_capturing(const Context&) { refuse(); }
void move_bytes(const void*, void*, std::size_t, bool, const Context&) { refuse(); }

}  // namespace foldnorm::cuda
