// The yardstick of the benchmarks: a CUDA kernel that only moves bytes.
#pragma once

#include "foldnorm/context.h"
#include "foldnorm/types.h"

namespace foldnorm {

// Copies `bytes` bytes, or only reads them if `destination` is null. The pointers and the size are
// multiples of 16.
FOLDNORM_API void move_bytes(const void* source, void* destination, std::size_t bytes,
                             const Context& context);

// The same with a launch that overlaps the end of the stream's previous kernel, as the operators'
// do on cards that allow it.
FOLDNORM_API void move_bytes_overlapping(const void* source, void* destination, std::size_t bytes,
                                         const Context& context);

}  // namespace foldnorm
