// The public functions of the row norms, and the checks of their arguments.
#include <limits>

#include "common/activations.h"
#include "common/entry_points.h"
#include "row_norm/plan/channel_norm.h"
#include "row_norm/plan/forced.h"
#include "row_norm/plan/plan.h"

namespace foldnorm::api {
namespace {

template <class AnyVolume>
void check_planes(const ChannelNorm& problem, const char* name, const AnyVolume& volume) {
  check_volume(problem, name, volume);
  if (volume.data != nullptr && problem.positions > 1 && volume.strides[2] != 1)
    refuse("the positions of " + std::string(name) + " must be adjacent");
}

void check_epilogue(const RowEpilogue& epilogue, Norm norm) {
  if (!PlainGates::has(epilogue.activation)) refuse("the row norms have no leaky_relu");
  const RowEpilogue plain = {epilogue.activation};
  if (norm != Norm::rms && epilogue != plain) refuse("only RMSNorm has a length and most_rstd");
  const bool is_valid = epilogue.length >= 0 && epilogue.most_rstd > 0;  // and neither is NaN
  if (!is_valid) refuse("length must not be negative, and most_rstd must be positive");
}

}  // namespace

template <>
bool has_work(const RowNormForward& args) {
  const Shape shape(args.rows, args.width);
  check_epilogue(args.epilogue, args.norm);
  shape.check_needed("input", args.input);
  shape.check_needed("output", args.output);
  shape.check("weight", args.weight);
  shape.check("bias", args.bias);
  if (args.residual.data != nullptr || args.sum.data != nullptr) {
    shape.check_needed("residual", args.residual);
    shape.check_needed("sum", args.sum);
  }
  return !shape.empty();
}

template <>
bool has_work(const RowNormBackward& args) {
  const Shape shape(args.rows, args.width);
  check_epilogue(args.epilogue, args.norm);
  shape.check_needed("input", args.input);
  shape.check_needed("grad_output", args.grad_output);
  shape.check("grad_sum", args.grad_sum);
  shape.check("weight", args.weight);
  shape.check("bias", args.bias);
  shape.check("grad_input", args.grad_input);
  shape.check("grad_residual", args.grad_residual);
  shape.check("grad_weight", args.grad_weight);
  shape.check("grad_bias", args.grad_bias);
  shape.need("rstd", args.rstd);
  if (args.norm == Norm::layer) shape.need("mean", args.mean);
  // Without rows, parameter gradients are still zeros to write.
  return args.width > 0 &&
         (parameter_gradients(args) > 0 || (args.rows > 0 && wants_input_gradient(args)));
}

template <>
bool has_work(const ChannelNormForward& args) {
  const Shape shape = check_images(args.problem);
  check_epilogue(args.problem.epilogue, args.problem.norm);
  shape.check("bias", args.bias);
  shape.need("output", args.output.data);
  check_planes(args.problem, "input", args.problem.input);
  check_planes(args.problem, "output", args.output);
  return true;
}

template <>
bool has_work(const ChannelNormBackward& args) {
  const Shape shape = check_images(args.problem);
  check_epilogue(args.problem.epilogue, args.problem.norm);
  shape.check("bias", args.bias);
  shape.need("rstd", args.rstd);
  if (args.problem.norm == Norm::layer) shape.need("mean", args.mean);
  check_planes(args.problem, "input", args.problem.input);
  check_planes(args.problem, "grad_input", args.grad_input);
  return check_gradients(args, shape);
}

}  // namespace foldnorm::api

namespace foldnorm {

FOLDNORM_DEFINE_OPERATOR(RowNormForward, RowForced)
FOLDNORM_DEFINE_OPERATOR(RowNormBackward, RowForced)
FOLDNORM_DEFINE_OPERATOR(ChannelNormForward, RowForced)
FOLDNORM_DEFINE_OPERATOR(ChannelNormBackward, RowForced)

int most_norm_channels(const Context& context, const RowEpilogue& epilogue) {
  if (context.cuda_device < 0) return std::numeric_limits<int>::max();
  return plan::most_norm_channels(api::card_for(context), is_fused(epilogue));
}

}  // namespace foldnorm
