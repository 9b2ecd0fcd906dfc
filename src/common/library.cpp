// The public functions that belong to no family, and what those of the families share.
#include "common/entry_points.h"
#include "foldnorm/build_info.h"
#include "foldnorm/floor.h"

namespace foldnorm {
namespace {

void checked_move(const void* source, void* destination, std::size_t bytes, bool overlaps,
                  const Context& context) {
  const auto all_bits = reinterpret_cast<std::uintptr_t>(source) |
                        reinterpret_cast<std::uintptr_t>(destination) | bytes;
  if (context.cuda_device < 0 || all_bits % plan::kPackBytes != 0) {
    throw std::invalid_argument(
        "foldnorm: move_bytes needs a CUDA device, and pointers and a size that are multiples of "
        "16");
  }
  if (bytes > 0) cuda::move_bytes(source, destination, bytes, overlaps, context);
}

}  // namespace

plan::Card api::card_for(const Context& context) {
  return plan::Forced(context.forced_plan).restrict(cuda::card(context.cuda_device));
}

void api::check_workspace(Workspace workspace, std::size_t needed) {
  if (needed == 0) return;
  if (workspace.size() < needed) {
    refuse("the workspace has " + std::to_string(workspace.size()) + " bytes, and needs " +
           std::to_string(needed));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data()) % plan::kPackBytes != 0) {
    refuse("the workspace is not aligned to 16 bytes");
  }
}

bool has_bfloat16_mma(const Context& context) {
  return context.cuda_device >= 0 && api::card_for(context).has_bfloat16_mma;
}

bool is_capturing(const Context& context) {
  return context.cuda_device >= 0 && cuda::is_capturing(context);
}

void move_bytes(const void* source, void* destination, std::size_t bytes, const Context& context) {
  checked_move(source, destination, bytes, false, context);
}

void move_bytes_overlapping(const void* source, void* destination, std::size_t bytes,
                            const Context& context) {
  checked_move(source, destination, bytes, true, context);
}

BuildInfo build_info() {
  return {FOLDNORM_CUDA_VERSION, FOLDNORM_CUDA_ARCHITECTURES, cpu::name_of(cpu::instruction_set()),
          FOLDNORM_WHY_NO_CUDA};
}

}  // namespace foldnorm
