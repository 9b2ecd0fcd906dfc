#include "api/checks.h"
#include "api/shape.h"
#include "ops/image_norm.h"

namespace foldnorm::api {
namespace {

// For an ImageNorm or a ChannelNorm.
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

template <class AnyVolume>
void check_planes(const ChannelNorm& problem, const char* name, const AnyVolume& volume) {
  check_volume(problem, name, volume);
  if (volume.data != nullptr && problem.positions > 1 && volume.strides[2] != 1)
    refuse("the positions of " + std::string(name) + " must be adjacent");
}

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
  const bool has_v = problem.formula == ImageFormula::evo_norm_b0 ||
                     (problem.formula == ImageFormula::evo_norm_s && problem.gate == Gate::silu);
  if (problem.v.data != nullptr && !has_v) refuse("this formula and gate have no v");
  if (has_statistics(problem)) shape.need("statistics", statistics);
  if (reinterpret_cast<std::uintptr_t>(statistics) % alignof(GroupScale) != 0)
    refuse("statistics is not aligned to 8 bytes");
  return shape;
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

}  // namespace

bool has_work(const ImageNormForward& args) {
  const Shape shape = check_image_norm(args.problem, args.statistics);
  shape.need("output", args.output.data);
  check_volume(args.problem, "output", args.output);
  shape.check("running_var", args.running_var);
  if (has_batch_statistics(args.problem.formula) && !args.problem.training)
    shape.need("running_var", args.running_var.data);
  return true;
}

bool has_work(const ImageNormBackward& args) {
  const Shape shape = check_image_norm(args.problem, args.statistics);
  check_volume(args.problem, "grad_input", args.grad_input);
  shape.check("grad_v", args.grad_v);
  if (args.grad_v.data != nullptr) shape.need("v", args.problem.v.data);
  return check_gradients(args, shape) || args.grad_v.data != nullptr;
}

bool has_work(const ChannelNormForward& args) {
  const Shape shape = check_images(args.problem);
  shape.check("bias", args.bias);
  shape.need("output", args.output.data);
  check_planes(args.problem, "input", args.problem.input);
  check_planes(args.problem, "output", args.output);
  return true;
}

bool has_work(const ChannelNormBackward& args) {
  const Shape shape = check_images(args.problem);
  shape.need("rstd", args.rstd);
  if (args.problem.norm == Norm::layer) shape.need("mean", args.mean);
  check_planes(args.problem, "input", args.problem.input);
  check_planes(args.problem, "grad_input", args.grad_input);
  return check_gradients(args, shape);
}

}  // namespace foldnorm::api
