// What every operator asks before it runs: are these tensors acceptable, and do the kernels or the
// composite form serve them?
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/library.h>

#include "common/operands.h"

namespace foldnorm::binding {

using MaybeDType = std::optional<at::ScalarType>;
using Tensors = std::vector<Tensor>;

// An operator with a leading underscore is a kernel's own. Exported programs call those, so they
// only gain trailing arguments with defaults.
inline void define_operator(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
}

// For an operator that only checks its operands and calls others, which vmap and TorchScript's
// tracer must then meet instead.
template <class Function>
void implement_composite(torch::Library& library, const char* name, Function* function) {
  for (const auto key :
       {c10::DispatchKey::CompositeImplicitAutograd,
        c10::DispatchKey::FuncTorchBatchedDecomposition, c10::DispatchKey::Tracer}) {
    library.impl(name, torch::dispatch(key, function));
  }
}

// A handle for calling one of our operators through the dispatcher.
template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <class Choice>
Choice choose(const char* argument, std::string_view given,
              std::initializer_list<std::pair<std::string_view, Choice>> choices) {
  for (const auto& [name, choice] : choices) {
    if (name == given) return choice;
  }
  std::string names;
  for (const auto& each : choices) names += c10::str(names.empty() ? "'" : ", '", each.first, "'");
  TORCH_CHECK_VALUE(false, "foldnorm: ", argument, " is '", given, "', but must be one of ", names);
}

// Whether torch.func, forward-mode or batched gradients are at work. They need ordinary operators.
inline bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kTransforms({c10::DispatchKey::FuncTorchBatched,
                                             c10::DispatchKey::FuncTorchGradWrapper,
                                             c10::DispatchKey::Batched});
  return tensor.defined() &&
         (tensor.key_set().has_any(kTransforms) || tensor._fw_grad(0).defined());
}

// Whether the call is recorded for a runtime without foldnorm, by torch.jit.trace or for ONNX.
inline bool leaves_pytorch(const Tensor& tensor) {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
         (tensor.key_set().has(c10::DispatchKey::Python) && exports_to_onnx());
}

inline bool may_be_opaque(const Tensor& tensor) {
  return has_kernels(tensor.device()) && !is_transformed(tensor) && !leaves_pytorch(tensor);
}

inline bool kernels_take(const Tensor& tensor) {
  return has_kernels(tensor.scalar_type()) && may_be_opaque(tensor);
}

inline bool kernels_take(const MaybeTensor& tensor) {
  return !present(tensor) || kernels_take(*tensor);
}

inline bool is_inside_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

template <class... Tensors>
bool kernels_serve(const Tensors&... tensors) {
  return !is_inside_transform() && (kernels_take(tensors) && ...);
}

inline Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// What a pair of any real dtypes is converted to.
inline at::ScalarType common_dtype(const Tensor& x, const Tensor& y) {
  if (x.scalar_type() == at::kDouble || y.scalar_type() == at::kDouble) return at::kDouble;
  return x.scalar_type() == y.scalar_type() && has_kernels(x.scalar_type()) ? x.scalar_type()
                                                                            : at::kFloat;
}

inline bool requires_grad(const Tensor& tensor) { return tensor.requires_grad(); }
inline bool requires_grad(const MaybeTensor& tensor) {
  return present(tensor) && tensor->requires_grad();
}

template <class... Tensors>
bool records_gradients(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

inline MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

inline std::vector<Tensor> defined_among(std::initializer_list<Tensor> tensors) {
  std::vector<Tensor> found;
  found.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) found.push_back(tensor);
  }
  return found;
}

}  // namespace foldnorm::binding
