// Checks operands against the sizes of their problem. Each check throws std::invalid_argument.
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

// For a problem of samples, channels and positions.
template <class Problem>
Shape check_images(const Problem& problem) {
  if (problem.samples < 1 || problem.channels < 1 || problem.positions < 1)
    refuse("a norm of images needs samples, channels and positions");
  const Shape shape(problem.samples, problem.positions);
  shape.check("weight", problem.weight);
  shape.need("input", problem.input.data);
  return shape;
}

template <class Problem, class AnyVolume>
void check_volume(const Problem& problem, const char* name, const AnyVolume& volume) {
  if (volume.data == nullptr) return;
  Shape(problem.samples, problem.positions).check(name, volume);
  if (problem.channels > 1 && problem.positions > 1 && volume.strides[1] != 1 &&
      volume.strides[2] != 1) {
    refuse("the channels or the positions of " + std::string(name) + " must be adjacent");
  }
}

// Whether any gradient is wanted.
template <class Args>
bool check_gradients(const Args& args, const Shape& shape) {
  shape.need("grad_output", args.grad_output.data);
  check_volume(args.problem, "grad_output", args.grad_output);
  shape.check("grad_weight", args.grad_weight);
  shape.check("grad_bias", args.grad_bias);
  return args.grad_input.data != nullptr || args.grad_weight.data != nullptr ||
         args.grad_bias.data != nullptr;
}

}  // namespace foldnorm::api
