// Stands in for the CUDA code in a build without nvcc.
#include <stdexcept>

#include "cuda/device.h"

namespace foldnorm::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "foldnorm was built without CUDA, because nvcc was not found, and cannot work on a CUDA "
      "device. Install the CUDA toolkit, put nvcc on PATH (or set CUDACXX) and install foldnorm "
      "again, or keep the data on the CPU.");
}

}  // namespace

const plan::Card& card(int /*device*/) { refuse(); }

void run(const RowNormForward&, const plan::RowNormPlan&, const Context&, std::byte*) { refuse(); }
void run(const RowNormBackward&, const plan::RowNormPlan&, const Context&, std::byte*) { refuse(); }
void run(const TanimotoForward&, const plan::TanimotoPlan&, const Context&, std::byte*) {
  refuse();
}
void run(const TanimotoBackward&, const plan::TanimotoPlan&, const Context&, std::byte*) {
  refuse();
}
void move_bytes(const void*, void*, std::size_t, const Context&) { refuse(); }

}  // namespace foldnorm::cuda
