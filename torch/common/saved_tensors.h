// What a backward pass gets back from its forward pass.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "common/composite.h"

namespace foldnorm::binding {

// Autograd notices a tensor that was written since, but not one whose storage is gone.
inline Tensors saved_tensors(const torch::autograd::AutogradContext& context, const Tensors& grads,
                             std::initializer_list<const char*> names) {
  Tensors saved = context.get_saved_variables();
  for (std::size_t i = 0; i < saved.size(); ++i) check_dense(std::data(names)[i], saved[i]);
  for (const Tensor& grad : grads) check_dense("the incoming gradient", grad);
  return saved;
}

// Compiled autograd would make a bare number symbolic, but keeps one in a tuple as a constant.
inline void save_eps(torch::autograd::AutogradContext& context, double eps) {
  context.saved_data["eps"] = std::tuple(eps);
}

inline double saved_eps(torch::autograd::AutogradContext& context) {
  return context.saved_data["eps"].toTupleRef().elements()[0].toDouble();
}

}  // namespace foldnorm::binding
