// The schemas. An operator with a leading underscore is a kernel's own, and may change.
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
      "bool centered, float eps, float weight_offset, ScalarType out_dtype, bool save) -> Tensor[]",
      tags);
  library.def(
      "_row_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor? weight, "
      "Tensor statistics, int dims, bool centered, float weight_offset, ScalarType? for_input, "
      "ScalarType? for_residual, ScalarType? for_weight, ScalarType? for_bias) -> Tensor[]",
      tags);

  library.def("tanimoto(Tensor x, Tensor y, int[]? dim, float eps, bool keepdim) -> Tensor", tags);
  library.def("_tanimoto_forward(Tensor x, Tensor y, int dims, float eps, bool save) -> Tensor[]",
              tags);
  library.def(
      "_tanimoto_backward(Tensor grad, Tensor x, Tensor y, Tensor sums, int dims, float eps, "
      "bool for_x, bool for_y) -> Tensor[]",
      tags);
}
