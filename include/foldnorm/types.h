// Views of memory that the caller owns. A null `data` means that the operand is absent.
#pragma once

#include <array>
#include <cstdint>

#define FOLDNORM_API __attribute__((visibility("default")))

namespace foldnorm {

enum class DType : std::uint8_t { float32, float16, bfloat16 };

constexpr int size_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// The activation after a norm. silu is x · sigmoid(x), and gelu is the form with erf.
// Only GroupNorm and BatchNorm have leaky_relu.
enum class Gate : std::uint8_t { none, relu, silu, gelu, leaky_relu };

// Rows of adjacent elements, `stride` elements apart. Only an element's own alignment is needed.
// A stride of 0 repeats one row.
struct ConstRows {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t stride = 0;
  // If not 0, rows come in groups of this many that start `group_stride` elements apart, like the
  // heads of one token's queries in a qkv tensor. There are then fewer than 2^31 rows.
  std::uint32_t group_rows = 0;
  std::int64_t group_stride = 0;
};

// Rows to write. They must not overlap each other.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t stride = 0;
};

// One value for each column.
struct ConstVector {
  const void* data = nullptr;
  DType dtype = DType::float32;
};

struct Vector {
  void* data = nullptr;
  DType dtype = DType::float32;
};

// Elements from one index of a three-dimensional array to the next, outermost first. None is
// negative, and 0 repeats.
using Strides = std::array<std::int64_t, 3>;

struct ConstVolume {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Strides strides = {};
};

// To write. Its elements must not overlap.
struct Volume {
  void* data = nullptr;
  DType dtype = DType::float32;
  Strides strides = {};
};

}  // namespace foldnorm
