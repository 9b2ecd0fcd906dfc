// Stands in for the CUDA code in a build without nvcc.
#include <stdexcept>

#include "cuda/operators.h"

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

#define FOLDNORM_REFUSE_RUN(Args, Plan) \
  void run(const Args&, const plan::Plan&, const Context&, std::byte*) { refuse(); }
FOLDNORM_FOR_EACH_OPERATOR(FOLDNORM_REFUSE_RUN)

bool is_capturing(const Context&) { refuse(); }
void move_bytes(const void*, void*, std::size_t, bool, const Context&) { refuse(); }

}  // namespace foldnorm::cuda
