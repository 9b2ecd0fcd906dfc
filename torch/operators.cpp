// The schemas. An operator with a leading underscore is a kernel's own. Exported programs
// call those, so they only gain trailing arguments with defaults.
#include <torch/library.h>

TORCH_LIBRARY(foldnorm, library) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def(
      "row_norm(Tensor input, Tensor? residual, SymInt[] normalized_shape, Tensor? weight, "
      "Tensor? bias, float? eps, bool centered, float weight_offset, ScalarType? out_dtype) "
      "-> Tensor[]",
      tags);
  library.def(
      "layer_norm_(Tensor(a!) input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
      "float eps) -> ()",
      tags);
  library.def(
      "_row_norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int dims, "
      "bool centered, float eps, float weight_offset, ScalarType out_dtype, bool save, "
      "bool of_channels=False) -> Tensor[]",
      tags);
  library.def(
      "_row_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, "
      "Tensor statistics, int dims, bool centered, float weight_offset, ScalarType? for_input, "
      "ScalarType? for_residual, ScalarType? for_weight, ScalarType? for_bias, "
      "bool of_channels=False) -> Tensor[]",
      tags);
  library.def(
      "channel_norm(Tensor input, Tensor? weight, Tensor? bias, float? eps, bool centered, "
      "ScalarType? out_dtype=None) -> Tensor",
      tags);

  library.def(
      "group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? "
      "activation, ScalarType? out_dtype) -> Tensor",
      tags);
  library.def(
      "evo_norm_s(Tensor input, int groups, Tensor? weight, Tensor? bias, Tensor? v, float eps, "
      "str? activation, str? spread, Tensor? gated) -> Tensor",
      tags);
  library.def(
      "evo_norm_b(Tensor input, str variant, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, bool training, float momentum, float eps) -> Tensor",
      tags);
  library.def(
      "_image_norm_forward(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor? "
      "running_var, int[] options, float eps, ScalarType out_dtype) -> (Tensor, Tensor)",
      tags);
  library.def(
      "_image_norm_update(Tensor input, Tensor? weight, Tensor? bias, Tensor? v, Tensor(a!) "
      "running_var, int[] options, float eps, float momentum) -> (Tensor, Tensor)",
      tags);
  library.def(
      "_image_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor? v, Tensor statistics, int[] options, bool[4] wanted) -> Tensor[]",
      tags);

  library.def(
      "tanimoto(Tensor x, Tensor y, int[]? dim, float eps, bool keepdim, bool exact=False) "
      "-> Tensor",
      tags);
  library.def("tanimoto_sums(Tensor x, Tensor y, int[]? dim, bool keepdim) -> Tensor[]", tags);
  library.def(
      "_tanimoto_forward(Tensor x, Tensor y, int[] dims, float? eps, bool save, bool exact) "
      "-> Tensor[]",
      tags);
  library.def(
      "_tanimoto_backward(Tensor grad, Tensor x, Tensor y, Tensor? sums, int[] dims, float eps, "
      "bool for_x, bool for_y) -> Tensor[]",
      tags);
  library.def("pairwise_tanimoto(Tensor x, Tensor? y, float eps) -> Tensor", tags);
  library.def("_pairwise_tanimoto(Tensor x, Tensor y, float eps) -> Tensor", tags);

  library.def(
      "overlap_loss(Tensor input, Tensor target, str overlap, str? activation, int? ignore_index, "
      "bool include_background, Tensor? weight, bool batch, float eps, str reduction) -> Tensor",
      tags);
  library.def(
      "_overlap_loss_forward(Tensor input, Tensor target, Tensor? weight, int[] options, "
      "float eps) -> (Tensor, Tensor)",
      tags);
  library.def(
      "_overlap_loss_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight, "
      "Tensor sums, int[] options, float eps, bool by_target) -> Tensor",
      tags);

  library.def("fingerprint_scores(Tensor queries, Tensor targets, float empty) -> Tensor", tags);
  library.def(
      "fingerprint_top_k(Tensor queries, Tensor targets, SymInt k, float empty, int first_own) -> "
      "(Tensor, Tensor)",
      tags);
  library.def(
      "_fingerprints_within(Tensor queries, Tensor targets, float threshold, int capacity, float "
      "empty, int first_own) -> (Tensor, Tensor, Tensor)",
      tags);
}
