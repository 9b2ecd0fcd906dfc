// Allocates the results of row norms with sides, and runs the core. On the meta device it only
// allocates.
#include <torch/library.h>

#include "row_norm/conditioned/levels.h"

namespace foldnorm::binding {
namespace {

// The operands as the kernels can read them. `residual` is the branch, in a backward pass.
class ConditionedCall {
 public:
  ConditionedCall(const KernelOperands& checked, const ConditionedOperands& given,
                  const ConditionedOptions& options)
      : input(checked.floating("input", given.input)), options_(options) {
    TORCH_CHECK(input.dim() >= 1 && input.dim() <= kMostConditionedRank, "foldnorm: input has ",
                input.dim(), " dimensions, but must have 1 to ", kMostConditionedRank);
    const auto side = [&](const char* name, const MaybeTensor& tensor) {
      check_broadcasts(name, tensor, input, input.sym_sizes().slice(input.dim() - 1));
      return present(tensor) ? checked.floating(name, *tensor) : Tensor();
    };
    residual = checked.floating("residual", given.residual, input.sym_sizes()).value_or(Tensor());
    parameters = {side("weight", given.weight), side("bias", given.bias),
                  side("scale", given.scale), side("shift", given.shift), side("gate", given.gate)};
    TORCH_CHECK(present(given.cos) == present(given.sin), "foldnorm: cos and sin come together");
    if (present(given.cos)) {
      check_tables(*given.cos, given.sin.value(), input);
      cos_ = checked.floating("cos", *given.cos);
      sin_ = checked.floating("sin", given.sin.value());
    }
    order_ = result_order(given, options);
  }

  // In the order of the rows.
  [[nodiscard]] Tensor allocate(LeadingDims dims, const c10::SymInt& width,
                                at::ScalarType dtype) const {
    return allocate_in_order(shape_along(dims, input, width), order_, input, dtype);
  }

  [[nodiscard]] Tensor result(MaybeDType dtype) const {
    if (!dtype) return {};
    check_kernel_dtype("a result", *dtype);
    return allocate_in_order(input.sym_sizes(), order_, input, *dtype);
  }

  static bool is_for_each_row(const SetsOfRows& sets, std::size_t parameter) {
    return parameter == kGate ? sets.gates_each_row
                              : parameter >= kScale && sets.modulates_each_row;
  }

  // `tensors` has the call's others. Only a backward pass cares what sides are the same for a set.
  RowLevels arrange(const SetsOfRows& sets, bool is_backward, RowTensors tensors) {
    tensors.of_rows.append({&input, &residual, &cos_, &sin_});
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const bool is_of_sets = i < kScale || (is_backward && !is_for_each_row(sets, i));
      (is_of_sets ? tensors.of_sets : tensors.of_rows).push_back(&parameters[i]);
    }
    const Tensor shaped = input;
    return {shaped, order_, sets, tensors};
  }

  [[nodiscard]] ConditionedNorm problem(const RowLevels& levels) const {
    TORCH_CHECK(input.size(-1) <= kMostConditionedWidth, "foldnorm: the rows have ", input.size(-1),
                " elements, but the kernels take up to ", kMostConditionedWidth);
    return {.conditioning = options_.conditioning,
            .norm = options_.centered ? Norm::layer : Norm::rms,
            .activation = options_.activation,
            .opens_by_sigmoid = options_.opens_by_sigmoid,
            .interleaved = options_.interleaved,
            .rotated = cos_.defined() ? static_cast<int>(cos_.size(-1)) : 0,
            .rows = levels.rows(),
            .width = static_cast<int>(input.size(-1)),
            .input = levels.read(input),
            .weight_offset = static_cast<float>(options_.weight_offset),
            .weight = levels.read(parameters[0]),
            .bias = levels.read(parameters[1]),
            .scale = levels.read(parameters[kScale]),
            .shift = levels.read(parameters[kScale + 1]),
            .gate = levels.read(parameters[kGate]),
            .cos = levels.read(cos_),
            .sin = levels.read(sin_)};
  }

  static constexpr std::size_t kScale = 2;
  static constexpr std::size_t kGate = 4;
  Tensor input;
  Tensor residual;
  std::array<Tensor, 5> parameters;  // the weight, bias, scale, shift and gate

 private:
  Tensor cos_;
  Tensor sin_;
  const ConditionedOptions& options_;
  at::DimVector order_;
};

constexpr LeadingDims kEveryDim = ~LeadingDims{0};

Tensors conditioned_forward(const Tensor& input, const MaybeTensor& residual,
                            const MaybeTensor& weight, const MaybeTensor& bias,
                            const MaybeTensor& scale, const MaybeTensor& shift,
                            const MaybeTensor& gate, const MaybeTensor& cos, const MaybeTensor& sin,
                            at::IntArrayRef list, double eps, double weight_offset,
                            at::ScalarType out_dtype, bool save) {
  const ConditionedOptions options = ConditionedOptions::from_list(list, weight_offset);
  const ConditionedOperands given = {input, residual, weight, bias, scale, shift, gate, cos, sin};
  ConditionedCall call(KernelOperands("input", input), given, options);
  Tensor output = call.result(out_dtype);
  Tensor sum = call.result(present(residual) ? MaybeDType(residual->scalar_type()) : std::nullopt);
  Tensor statistics = save ? call.allocate(kEveryDim, 2, at::kFloat) : Tensor();
  Tensors results = defined_among({output, sum, statistics});
  if (input.is_meta() || input.numel() == 0) return results;

  const RowLevels levels =
      call.arrange(SetsOfRows(given, options), false, {.results = {&output, &sum, &statistics}});
  run_beside(input,
             ConditionedNormForward{call.problem(levels), levels.read(call.residual),
                                    static_cast<float>(eps), levels.written(output),
                                    levels.written(sum), levels.written(statistics)},
             Direction::forward);
  return results;
}

Tensors conditioned_backward(const Tensor& given_grad_output, const MaybeTensor& given_grad_sum,
                             const Tensor& input, const MaybeTensor& branch,
                             const MaybeTensor& weight, const MaybeTensor& bias,
                             const MaybeTensor& scale, const MaybeTensor& shift,
                             const MaybeTensor& gate, const MaybeTensor& cos,
                             const MaybeTensor& sin, const Tensor& given_statistics,
                             at::IntArrayRef list, double weight_offset, MaybeDType for_input,
                             MaybeDType for_residual, std::int64_t wanted) {
  const ConditionedOptions options = ConditionedOptions::from_list(list, weight_offset);
  const ConditionedOperands given = {input, branch, weight, bias, scale, shift, gate, cos, sin};
  const KernelOperands checked("input", input);
  ConditionedCall call(checked, given, options);
  Tensor grad_output = checked.floating("grad_output", given_grad_output, input.sym_sizes());
  Tensor grad_sum =
      checked.floating("grad_sum", given_grad_sum, input.sym_sizes()).value_or(Tensor());
  Tensor statistics =
      checked.float32("statistics", given_statistics, shape_along(kEveryDim, input, 2));

  Tensor grad_input = call.result(for_input);
  Tensor grad_residual = call.result(for_residual);
  Tensors results = defined_among({grad_input, grad_residual});
  std::array<Tensor, 5> gradients;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if ((wanted >> i & 1) == 0) continue;
    const Tensor& own = call.parameters[i];
    TORCH_CHECK(own.defined(), "foldnorm: the gradient of an operand is wanted, but it is None");
    results.push_back(gradients[i] = allocate(own.sym_sizes(), input, own.scalar_type()));
  }
  if (input.is_meta()) return results;
  if (input.numel() == 0) {
    for (const Tensor& each : results) each.zero_();
    return results;
  }

  // A side that broadcasts further than the kernel sums gets its gradient through a larger one.
  const SetsOfRows sets(given, options);
  RowTensors tensors = {.of_rows = {&grad_output, &grad_sum, &statistics},
                        .results = {&grad_input, &grad_residual}};
  std::array<Tensor, 5> written = gradients;
  for (std::size_t i = 0; i < written.size(); ++i) {
    if (!written[i].defined()) continue;
    const LeadingDims own = varying_dims(written[i], input);
    if (i < ConditionedCall::kScale && own == 0) continue;  // the kernel sums it over the sets
    const bool is_for_each_row = ConditionedCall::is_for_each_row(sets, i);
    const LeadingDims dims = is_for_each_row ? sets.all : sets.dims;
    if (own != dims) written[i] = call.allocate(dims, input.size(-1), at::kFloat);
    (is_for_each_row ? tensors.results : tensors.set_results).push_back(&written[i]);
  }
  const RowLevels levels = call.arrange(sets, true, tensors);
  run_beside(input,
             ConditionedNormBackward{call.problem(levels), levels.read(call.residual),
                                     levels.read(statistics), levels.read(grad_output),
                                     levels.read(grad_sum), levels.written(grad_input),
                                     levels.written(grad_residual), levels.written(written[0]),
                                     levels.written(written[1]), levels.written(written[2]),
                                     levels.written(written[3]), levels.written(written[4])},
             Direction::backward);
  for (std::size_t i = 0; i < written.size(); ++i) {
    if (!written[i].is_same(gradients[i]))
      gradients[i].copy_(written[i].sum_to_size(gradients[i].sizes()));
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(foldnorm, CompositeExplicitAutograd, library) {
  library.impl("_conditioned_norm_forward", conditioned_forward);
  library.impl("_conditioned_norm_backward", conditioned_backward);
}

}  // namespace foldnorm::binding
