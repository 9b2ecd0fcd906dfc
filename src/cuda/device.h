// The CUDA side as plain C++ sees it. A build without nvcc has absent.cpp behind it.
#pragma once

#include "foldnorm/context.h"
#include "plan/card.h"

namespace foldnorm::cuda {

// Read once for each device.
FOLDNORM_API const plan::Card& card(int device);

bool is_capturing(const Context& context);
void move_bytes(const void* source, void* destination, std::size_t bytes, bool overlaps,
                const Context& context);

}  // namespace foldnorm::cuda
