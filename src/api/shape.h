// Checks operands against the sizes of their problem.
#pragma once

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "foldnorm/types.h"

namespace foldnorm::api {

[[noreturn]] inline void refuse(const std::string& why) {
  throw std::invalid_argument("foldnorm: " + why);
}

inline void check_strides(const char* name, const Strides& strides) {
  if (std::ranges::min(strides) < 0) refuse(std::string(name) + " has a negative stride");
}

struct Shape {
  std::int64_t rows;
  std::int64_t width;

  Shape(std::int64_t rows, std::int64_t width) : rows(rows), width(width) {
    if (rows < 0 || width < 0) {
      refuse("rows and width must not be negative, got " + std::to_string(rows) + " and " +
             std::to_string(width));
    }
  }

  [[nodiscard]] bool empty() const { return rows == 0 || width == 0; }

  void need(const char* name, const void* data) const {
    if (data == nullptr && !empty()) refuse(std::string(name) + " is needed, and is null");
  }

  template <class Operand>
  void check(const char* name, const Operand& operand) const {
    if (reinterpret_cast<std::uintptr_t>(operand.data) % size_of(operand.dtype) != 0) {
      refuse(std::string(name) + " is not aligned to its elements");
    }
    if constexpr (std::is_same_v<Operand, ConstRows>) {
      if (operand.group_rows != 0 && rows > std::numeric_limits<std::int32_t>::max()) {
        refuse(std::string(name) + " has its rows in groups, which needs fewer than 2^31 rows");
      }
    }
    if constexpr (requires { operand.strides; }) check_strides(name, operand.strides);
    if constexpr (std::is_same_v<Operand, Rows>) {
      if (operand.data != nullptr && rows > 1 && std::abs(operand.stride) < width) {
        refuse("the rows of " + std::string(name) + " overlap: its stride is " +
               std::to_string(operand.stride) + " and the width " + std::to_string(width));
      }
    }
  }

  template <class Operand>
  void check_needed(const char* name, const Operand& operand) const {
    need(name, operand.data);
    check(name, operand);
  }
};

}  // namespace foldnorm::api
