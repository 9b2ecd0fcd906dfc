// The public functions of the image norms, and the checks of their arguments.
#include "common/entry_points.h"
#include "image_norm/plan/forced.h"
#include "image_norm/plan/plan.h"

namespace foldnorm::api {
namespace {

Shape check_image_norm(const ImageNorm& problem, const float* statistics) {
  const Shape shape = check_images(problem);
  check_volume(problem, "input", problem.input);
  shape.check("bias", problem.bias);
  shape.check("v", problem.v);
  const bool is_batch = has_batch_statistics(problem.formula);
  if (problem.groups < 1 || problem.channels % problem.groups != 0 ||
      (is_batch && problem.groups != problem.channels)) {
    refuse("groups is " + std::to_string(problem.groups) + ", but must " +
           (is_batch ? "equal" : "divide") + " channels, " + std::to_string(problem.channels));
  }
  if (is_batch && problem.gate != Gate::none) refuse("the B formulas have no gate");
  if (problem.gate == Gate::leaky_relu && problem.formula != ImageFormula::group_norm)
    refuse("only group_norm has leaky_relu");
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
  if (has_batch_statistics(args.problem.formula) && !args.problem.training)
    shape.need("running_var", args.running_var.data);
  return true;
}

template <>
bool has_work(const ImageNormBackward& args) {
  const Shape shape = check_image_norm(args.problem, args.statistics);
  check_volume(args.problem, "grad_input", args.grad_input);
  shape.check("grad_v", args.grad_v);
  if (args.grad_v.data != nullptr) shape.need("v", args.problem.v.data);
  return check_gradients(args, shape) || args.grad_v.data != nullptr;
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(ImageNormForward, ImageForced)
FOLDNORM_DEFINE_OPERATOR(ImageNormBackward, ImageForced)

}  // namespace foldnorm
