// The public functions of the losses, and the checks of their arguments.
#include "common/entry_points.h"
#include "loss/plan/forced.h"
#include "loss/plan/plan.h"

namespace foldnorm::api {
namespace {

void check_adjacent(const char* name, const OverlapLoss& problem, const Strides& strides) {
  if (problem.classes > 1 && problem.positions > 1 && strides[1] != 1 && strides[2] != 1)
    refuse("the classes or the positions of " + std::string(name) + " must be adjacent");
}

void check_terms(const OverlapLoss& problem) {
  const bool is_unscored = problem.reduction == Reduction::unscored;
  if (problem.overlap == Overlap::plain_sums && !is_unscored) refuse("plain sums have no score");
  if (!problem.cross_entropy.is_added) return;
  const bool is_dice = problem.overlap == Overlap::dice || problem.overlap == Overlap::squared_dice;
  if (!is_dice || problem.activation == Activation::none ||
      (!is_unscored && problem.reduction != Reduction::mean))
    refuse("cross entropy needs a Dice overlap, an activation, and the mean or no score");
}

Shape check_loss(const OverlapLoss& problem) {
  const int least_classes =
      problem.include_background && problem.activation != Activation::softmax ? 1 : 2;
  if (problem.classes < least_classes || problem.classes > kMaxLossClasses) {
    refuse("classes is " + std::to_string(problem.classes) + ", but must be from " +
           std::to_string(least_classes) + " to " + std::to_string(kMaxLossClasses));
  }
  if (problem.samples < 1 || problem.positions < 1) refuse("a loss needs samples and positions");
  const Shape shape(problem.samples, problem.positions);
  shape.check_needed("input", problem.input);
  check_adjacent("input", problem, problem.input.strides);

  const LossTarget& target = problem.target;
  shape.need("target", target.data);
  check_strides("target", target.strides);
  if (reinterpret_cast<std::uintptr_t>(target.data) % size_of(target.type) != 0)
    refuse("target is not aligned to its elements");
  if (!target.is_labels) {
    check_adjacent("target", problem, target.strides);
  } else if (target.type == TargetType::float16 || target.type == TargetType::bfloat16 ||
             (problem.positions > 1 && target.strides[2] != 1)) {
    refuse("labels must be adjacent integers or float32s");
  }
  check_terms(problem);
  return shape;
}

}  // namespace

template <>
bool has_work(const OverlapLossForward& args) {
  check_loss(args.problem).need("loss", args.loss);
  return true;
}

template <>
bool has_work(const OverlapLossBackward& args) {
  const Shape shape = check_loss(args.problem);
  shape.need("sums", args.sums);
  shape.need("grad_loss", args.grad_loss);
  shape.check_needed("gradient", args.gradient);
  check_adjacent("gradient", args.problem, args.gradient.strides);
  if (args.by_target && args.problem.target.is_labels) refuse("labels have no gradient");
  if (args.by_target && args.problem.cross_entropy.is_added)
    refuse("cross entropy has no gradient by the target");
  return true;
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(OverlapLossForward, LossForced)
FOLDNORM_DEFINE_OPERATOR(OverlapLossBackward, LossForced)

}  // namespace foldnorm
