// The public functions of the conditioned row norms, and the checks of their arguments.
#include "common/entry_points.h"
#include "row_norm/plan/conditioned.h"
#include "row_norm/plan/forced.h"

namespace foldnorm::api {
namespace {

enum class Need : std::uint8_t { absent, optional, needed };

constexpr Need needed_if(bool holds) { return holds ? Need::needed : Need::absent; }
constexpr Need optional_if(bool holds) { return holds ? Need::optional : Need::absent; }

template <class AnyVolume>
void check_operand(const char* name, const AnyVolume& operand, Need need) {
  const Shape shape(1, 1);
  shape.check(name, operand);
  if (need == Need::needed || operand.strides != Strides{}) shape.need(name, operand.data);
  if (need == Need::absent && is_there(operand))
    refuse(std::string(name) + " has no place in this conditioning");
}

// Along the first `indices`, a result must have a row of its own.
void check_result(const ConditionedNorm& problem, const char* name, const Volume& result, Need need,
                  int indices = 3) {
  check_operand(name, result, need);
  for (int index = 0; index < indices && is_there(result); ++index) {
    if (problem.rows[index] > 1 && result.strides[index] < problem.width)
      refuse("the rows of " + std::string(name) + " overlap");
  }
}

void check_statistics(const ConstVolume& statistics, Need need) {
  check_operand("statistics", statistics, need);
  const auto [set, outer, inner] = statistics.strides;
  if (statistics.dtype != DType::float32 ||
      (reinterpret_cast<std::intptr_t>(statistics.data) / 4 | set | outer | inner) % 2 != 0)
    refuse("statistics must be pairs of floats, aligned to 8 bytes");
}

void check_sizes(const ConditionedNorm& problem) {
  const bool rotates = problem.conditioning == Conditioning::rotation;
  const std::int64_t most = rotates ? kMostRotaryWidth : kMostConditionedWidth;
  if (problem.width < 1 || problem.width > most) {
    refuse("width is " + std::to_string(problem.width) + ", but must be from 1 to " +
           std::to_string(most));
  }
  std::int64_t room = std::numeric_limits<std::int32_t>::max();
  for (const std::int64_t size : problem.rows) {
    if (size < 1 || size > room) refuse("there must be rows, and fewer than 2^31");
    room /= size;
  }
  if (rotates ? problem.rotated < 2 || problem.rotated > problem.width || problem.rotated % 2 != 0
              : problem.rotated != 0)
    refuse("rotated must be even and from 2 to the width for a rotation, and else 0");
}

void check_problem(const ConditionedNorm& problem) {
  check_sizes(problem);
  const bool modulates = problem.conditioning == Conditioning::modulation;
  const bool rotates = problem.conditioning == Conditioning::rotation;
  if (!modulates && (problem.norm != Norm::rms || problem.activation != Gate::none))
    refuse("only a modulation is of LayerNorm, or has an activation");
  if (!PlainGates::has(problem.activation)) refuse("the row norms have no leaky_relu");
  check_operand("input", problem.input, Need::needed);
  check_operand("weight", problem.weight, Need::optional);
  check_operand("bias", problem.bias, optional_if(modulates));
  check_operand("scale", problem.scale, optional_if(modulates));
  check_operand("shift", problem.shift, optional_if(modulates));
  check_operand("gate", problem.gate, modulates ? Need::optional : needed_if(!rotates));
  check_operand("cos", problem.cos, needed_if(rotates));
  check_operand("sin", problem.sin, needed_if(rotates));
  if (varies_in_set(problem.weight) || varies_in_set(problem.bias))
    refuse("the weight and the bias must be the same for all rows of a set");
}

}  // namespace

template <>
bool has_work(const ConditionedNormForward& args) {
  const ConditionedNorm& problem = args.problem;
  check_problem(problem);
  const bool adds = problem.conditioning == Conditioning::modulation &&
                    (is_there(args.residual) || is_there(args.sum) || is_there(problem.gate));
  check_operand("residual", args.residual, needed_if(adds));
  check_result(problem, "sum", args.sum, needed_if(adds));
  check_result(problem, "output", args.output, Need::needed);
  check_statistics(as_const(args.statistics), Need::optional);
  return true;
}

template <>
bool has_work(const ConditionedNormBackward& args) {
  const ConditionedNorm& problem = args.problem;
  check_problem(problem);
  const bool modulates = problem.conditioning == Conditioning::modulation;
  check_statistics(args.statistics, Need::needed);
  check_operand("grad_output", args.grad_output, Need::needed);
  check_operand("grad_sum", args.grad_sum, optional_if(modulates));
  check_operand("branch", args.branch,
                modulates && is_there(args.grad_gate) ? Need::needed : Need::optional);
  check_result(problem, "grad_input", args.grad_input, Need::optional);
  check_result(problem, "grad_residual", args.grad_residual, optional_if(modulates));
  const auto check_side = [&](const char* name, const Volume& gradient, const ConstVolume& side,
                              bool is_for_each_row) {
    check_result(problem, name, gradient, optional_if(is_there(side)), is_for_each_row ? 3 : 1);
  };
  check_side("grad_scale", args.grad_scale, problem.scale, modulates_each_row(args));
  check_side("grad_shift", args.grad_shift, problem.shift, modulates_each_row(args));
  check_side("grad_gate", args.grad_gate, problem.gate,
             !modulates || varies_in_set(problem.gate) || varies_in_set(args.grad_gate));
  check_operand("grad_weight", args.grad_weight, Need::optional);
  check_operand("grad_bias", args.grad_bias, optional_if(modulates));
  if (varies_in_set(args.grad_weight) || varies_in_set(args.grad_bias))
    refuse("the gradients of the weight and the bias are summed over the rows of a set");
  return true;
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(ConditionedNormForward, RowForced)
FOLDNORM_DEFINE_OPERATOR(ConditionedNormBackward, RowForced)

}  // namespace foldnorm
