// All that a patched module asks of its input and its thread, as one number. Python needs half a
// microsecond to ask for the parts.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/python_variable.h>

namespace foldnorm::binding {

// Equal for contiguous tensors of one dtype, device and rank, under the same gradient and autocast
// modes. Nothing for any other object, under a TorchFunctionMode, and while TorchScript traces.
inline std::optional<std::uint64_t> call_key(PyObject* object) {
  if (!THPVariable_CheckExact(object) || at::impl::torch_function_mode_enabled() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer))
    return std::nullopt;
  const at::Tensor& x = THPVariable_Unpack(object);
  if (x.is_nested() || x.layout() != at::kStrided || !x.is_contiguous() || x.dim() > 255)
    return std::nullopt;
  const auto autocast_of = [](at::DeviceType device) {
    return at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device)
                                                     : at::ScalarType::Undefined;
  };
  const auto bytes = [](auto... parts) {
    std::uint64_t key = 0;
    ((key = key << 8 | static_cast<std::uint8_t>(parts)), ...);
    return key;
  };
  return bytes(x.scalar_type(), x.device().type(), x.device().index(), x.dim(),
               at::GradMode::is_enabled(), autocast_of(at::kCPU), autocast_of(at::kCUDA));
}

}  // namespace foldnorm::binding
