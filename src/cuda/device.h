// The CUDA side as plain C++ sees it. A CPU-only build has absent.cpp behind it.
#pragma once

#include "foldnorm/context.h"
#include "plan/card.h"

namespace foldnorm::cuda {

inline constexpr int kMaxDevices = 64;  // the bits of a kernel's `prepared` mask

// Read once for each device.
FOLDNORM_API const plan::Card& card(int device);

// What the context's stream may use of its card: in a green context, only a part.
plan::Card usable_card(const Context& context);

bool is_capturing(const Context& context);
void move_bytes(const void* source, void* destination, std::size_t bytes, bool overlaps,
                const Context& context);

}  // namespace foldnorm::cuda
