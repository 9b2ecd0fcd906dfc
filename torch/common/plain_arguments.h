// Reads Python arguments for a direct call into the dispatcher, if they are plain: no tensor
// subclass, no tracing proxy and no wrong type.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "common/core.h"

namespace foldnorm::binding {

// A list of integers, which an operator's argument then points into.
struct PlainIntegers {
  std::optional<at::DimVector> values;

  // NOLINTBEGIN(google-explicit-constructor): it stands in for either kind of argument
  operator c10::SymIntArrayRef() const { return c10::fromIntArrayRefSlow(values.value()); }
  operator at::OptionalIntArrayRef() const {
    return values ? at::OptionalIntArrayRef(*values) : std::nullopt;
  }
  // NOLINTEND(google-explicit-constructor)
};

class PlainArguments {
 public:
  [[nodiscard]] bool all_plain() const { return plain_; }

  // Gives something that converts to T.
  template <class T>
  auto read(PyObject* value) {
    return read(value, std::type_identity<std::remove_cvref_t<T>>{});
  }

 private:
  template <class T>
  using As = std::type_identity<T>;

  Tensor read(PyObject* value, As<Tensor> /*type*/) {
    return expect(THPVariable_CheckExact(value) && !THPVariable_Unpack(value).is_nested())
               ? THPVariable_Unpack(value)
               : Tensor();
  }

  double read(PyObject* value, As<double> /*type*/) {
    return expect(PyFloat_CheckExact(value)) ? PyFloat_AS_DOUBLE(value) : 0;
  }

  bool read(PyObject* value, As<bool> /*type*/) {
    return expect(PyBool_Check(value)) && value == Py_True;
  }

  std::int64_t read(PyObject* value, As<std::int64_t> /*type*/) {
    if (!expect(PyLong_CheckExact(value))) return 0;
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return expect(overflow == 0 && c10::SymInt::check_range(number)) ? number : 0;
  }

  std::string_view read(PyObject* value, As<std::string_view> /*type*/) {
    if (!expect(PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value))) return {};
    return {static_cast<const char*>(PyUnicode_DATA(value)),
            static_cast<std::size_t>(PyUnicode_GET_LENGTH(value))};
  }

  at::ScalarType read(PyObject* value, As<at::ScalarType> /*type*/) {
    return expect(THPDtype_Check(value)) ? reinterpret_cast<THPDtype*>(value)->scalar_type
                                         : at::kFloat;
  }

  PlainIntegers read(PyObject* value, As<c10::SymIntArrayRef> /*type*/) {
    at::DimVector found;
    if (!expect(PyTuple_Check(value) || PyList_Check(value))) return {};
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i)
      found.push_back(read<std::int64_t>(PySequence_Fast_GET_ITEM(value, i)));
    return {found};
  }

  PlainIntegers read(PyObject* value, As<at::OptionalIntArrayRef> /*type*/) {
    return value == Py_None ? PlainIntegers{} : read(value, As<c10::SymIntArrayRef>{});
  }

  template <class T>
  std::optional<T> read(PyObject* value, As<std::optional<T>> /*type*/) {
    if (value == Py_None) return std::nullopt;
    return read(value, As<T>{});
  }

  bool expect(bool holds) {
    plain_ = plain_ && holds;
    return holds;
  }

  bool plain_ = !at::impl::torch_function_mode_enabled();
};

}  // namespace foldnorm::binding
