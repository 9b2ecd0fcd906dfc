// What the elements of a loss's target mean.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "common/portable.h"
#include "foldnorm/overlap_loss.h"

namespace foldnorm {

FOLDNORM_INLINE bool is_floating(TargetType type) {
  return type == TargetType::float32 || type == TargetType::float16 || type == TargetType::bfloat16;
}

// Calls body(a value of the integer type).
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
FOLDNORM_INLINE void with_integer(TargetType type, Body&& body) {
  if (type == TargetType::uint8) return body(std::uint8_t{});
  if (type == TargetType::int64) return body(std::int64_t{});
  if (type == TargetType::int32) return body(std::int32_t{});
  if (type == TargetType::int8) return body(std::int8_t{});
  if (type == TargetType::int16) return body(std::int16_t{});
  if (type == TargetType::uint16) return body(std::uint16_t{});
  body(std::uint32_t{});
}

// Reads labels by their bits, extended with zeros, so that only their size matters to a kernel.
struct LabelCodes {
  std::uint64_t ignored_bits = 0;
  unsigned classes = 0;  // those that the type can name
  int size = 0;
  bool ignores = false;
  bool are_floats = false;
  float ignored_value = std::numeric_limits<float>::quiet_NaN();  // in a dense target

  FOLDNORM_INLINE explicit LabelCodes(const OverlapLoss& problem) {
    const LossTarget& target = problem.target;
    if (target.ignores) ignored_value = static_cast<float>(target.ignored);
    if (!target.is_labels) return;
    are_floats = is_floating(target.type);
    with_integer(are_floats ? TargetType::int32 : target.type, [&](auto type) {
      using Label = decltype(type);
      size = sizeof(Label);
      const std::int64_t last = std::numeric_limits<Label>::max();
      classes = 1 + static_cast<unsigned>(problem.classes <= last ? problem.classes - 1 : last);
      ignores = target.ignores && static_cast<Label>(target.ignored) == target.ignored;
      ignored_bits = static_cast<std::make_unsigned_t<Label>>(target.ignored);
    });
  }

  // The bits of the int32 that a float32 label stands for. One that is not whole gets bits that no
  // int32 has.
  static FOLDNORM_INLINE std::uint64_t of_float(std::uint64_t bits) {
    float value = 0;
    const auto word = static_cast<std::uint32_t>(bits);
    std::memcpy(&value, &word, sizeof(value));
    const int whole = fabsf(value) < 0x1p31F ? static_cast<int>(value) : 0;
    return static_cast<float>(whole) == value ? static_cast<std::uint32_t>(whole)
                                              : std::uint64_t{1} << 32;
  }

  [[nodiscard]] FOLDNORM_INLINE bool is_class(std::uint64_t bits) const { return bits < classes; }
  [[nodiscard]] FOLDNORM_INLINE bool is_ignored(std::uint64_t bits) const {
    return ignores && bits == ignored_bits;
  }
};

}  // namespace foldnorm
