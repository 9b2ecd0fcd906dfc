// The public functions of the image norms, and the checks of their arguments.
#include "common/entry_points.h"
#include "image_norm/plan/forced.h"
#include "image_norm/plan/plan.h"

namespace foldnorm::api {
namespace {

// Only for what is_norm_then_gate().
void check_belongs(const ImageNorm& problem, const char* name, bool is_given) {
  if (is_given && !is_norm_then_gate(problem.formula))
    refuse("only group_norm and batch_norm have " + std::string(name));
}

void check_side(const ImageNorm& problem, const char* name, const ConstRows& side) {
  check_belongs(problem, name, side.data != nullptr);
  Shape(problem.samples, problem.channels).check(name, side);
  if (side.group_rows != 0 || side.stride < 0 || (side.data == nullptr && side.stride != 0))
    refuse("the rows of " + std::string(name) + " must exist, and be a stride of 0 or more apart");
}

void check_side_gradient(const ImageNorm& problem, const char* name, const Rows& gradient,
                         const ConstRows& side) {
  if (gradient.data == nullptr && gradient.stride == 0) return;
  const Shape shape(gradient.stride == 0 && side.stride == 0 ? 1 : problem.samples,
                    problem.channels);
  shape.check_needed(name, gradient);
  if (side.data == nullptr) refuse(std::string(name) + " needs its side");
}

Shape check_image_norm(const ImageNorm& problem, const float* statistics) {
  const Shape shape = check_images(problem);
  check_volume(problem, "input", problem.input);
  shape.check("bias", problem.bias);
  shape.check("v", problem.v);
  check_side(problem, "input_bias", problem.input_bias);
  check_side(problem, "scale", problem.scale);
  check_side(problem, "shift", problem.shift);
  const bool is_batch = has_batch_statistics(problem.formula) || is_batch_norm(problem);
  if (problem.groups < 1 || problem.channels % problem.groups != 0 ||
      (is_batch && problem.groups != problem.channels)) {
    refuse("groups is " + std::to_string(problem.groups) + ", but must " +
           (is_batch ? "equal" : "divide") + " channels, " + std::to_string(problem.channels));
  }
  if (has_batch_statistics(problem.formula) && problem.gate != Gate::none)
    refuse("the B formulas have no gate");
  check_belongs(problem, "leaky_relu", problem.gate == Gate::leaky_relu);
  const bool has_v = problem.formula == ImageFormula::evo_norm_b0 ||
                     (problem.formula == ImageFormula::evo_norm_s && problem.gate == Gate::silu);
  if (problem.v.data != nullptr && !has_v) refuse("this formula and gate have no v");
  if (has_statistics(problem)) shape.need("statistics", statistics);
  if (reinterpret_cast<std::uintptr_t>(statistics) % alignof(GroupScale) != 0)
    refuse("statistics is not aligned to 8 bytes");
  return shape;
}

}  // namespace

template <>
bool has_work(const ImageNormForward& args) {
  const Shape shape = check_image_norm(args.problem, args.statistics);
  shape.need("output", args.output.data);
  check_volume(args.problem, "output", args.output);
  shape.check("running_var", args.running_var);
  shape.check("running_mean", args.running_mean);
  if (is_frozen(args.problem)) shape.need("running_mean", args.running_mean.data);
  if (is_frozen(args.problem) ||
      (has_batch_statistics(args.problem.formula) && !args.problem.training))
    shape.need("running_var", args.running_var.data);
  if (args.running_mean.data != nullptr && !is_batch_norm(args.problem))
    refuse("only batch_norm has running_mean");
  check_belongs(args.problem, "a residual", args.residual.data != nullptr);
  check_volume(args.problem, "residual", args.residual);
  return true;
}

template <>
bool has_work(const ImageNormBackward& args) {
  const Shape shape = check_image_norm(args.problem, args.statistics);
  check_volume(args.problem, "grad_input", args.grad_input);
  shape.check("grad_v", args.grad_v);
  if (args.grad_v.data != nullptr) shape.need("v", args.problem.v.data);
  const ImageNorm& problem = args.problem;
  check_side_gradient(problem, "grad_input_bias", args.grad_input_bias, problem.input_bias);
  check_side_gradient(problem, "grad_scale", args.grad_scale, problem.scale);
  check_side_gradient(problem, "grad_shift", args.grad_shift, problem.shift);
  const bool has_residual =
      args.output_or_residual.data != nullptr || args.grad_residual.data != nullptr;
  check_belongs(problem, "a residual", has_residual);
  if (has_residual) {
    shape.need("output_or_residual", args.output_or_residual.data);
    shape.need("grad_residual", args.grad_residual.data);
    check_volume(problem, "output_or_residual", args.output_or_residual);
    check_volume(problem, "grad_residual", args.grad_residual);
  }
  return check_gradients(args, shape) || wants_parameter_gradients(args) || has_residual;
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(ImageNormForward, ImageForced)
FOLDNORM_DEFINE_OPERATOR(ImageNormBackward, ImageForced)

}  // namespace foldnorm
