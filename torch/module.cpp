// The Python module. Its operators enter the dispatcher directly, which is about 2 µs quicker than
// torch.ops. They take only plain arguments, and return None for anything else (a tensor subclass,
// a tracing proxy, a wrong type), which Python then passes to torch.ops.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "foldnorm/build_info.h"
#include "foldnorm/floor.h"
#include "operators.h"

namespace foldnorm::binding {
namespace {

namespace py = pybind11;

class PlainArguments {
 public:
  [[nodiscard]] bool all_plain() const { return plain_; }

  Tensor tensor(py::handle value) {
    return expect(THPVariable_CheckExact(value.ptr())) ? THPVariable_Unpack(value.ptr()) : Tensor();
  }

  double number(py::handle value) {
    return expect(PyFloat_CheckExact(value.ptr())) ? PyFloat_AS_DOUBLE(value.ptr()) : 0;
  }

  bool flag(py::handle value) {
    return expect(PyBool_Check(value.ptr())) && value.ptr() == Py_True;
  }

  at::ScalarType dtype(py::handle value) {
    return expect(THPDtype_Check(value.ptr()))
               ? reinterpret_cast<THPDtype*>(value.ptr())->scalar_type
               : at::kFloat;
  }

  at::DimVector integers(py::handle value) {
    at::DimVector found;
    if (!expect(PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))) return found;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(value.ptr(), i);
      int overflow = 0;
      if (expect(PyLong_CheckExact(item)))
        found.push_back(PyLong_AsLongLongAndOverflow(item, &overflow));
      expect(overflow == 0 && (found.empty() || c10::SymInt::check_range(found.back())));
    }
    return found;
  }

  template <class T>
  std::optional<T> optional(T (PlainArguments::*read)(py::handle), py::handle value) {
    if (value.is_none()) return std::nullopt;
    return (this->*read)(value);
  }

 private:
  bool expect(bool holds) {
    plain_ = plain_ && holds;
    return holds;
  }

  bool plain_ = !at::impl::torch_function_mode_enabled();
};

template <class Call>
py::object call_if_plain(const PlainArguments& arguments, Call call) {
  if (!arguments.all_plain()) return py::none();
  HANDLE_TH_ERRORS
  return py::cast([&] {
    const py::gil_scoped_release released;
    return call();
  }());
  END_HANDLE_TH_ERRORS_PYBIND
}

py::object enter_row_norm(py::handle input, py::handle residual, py::handle shape,
                          py::handle weight, py::handle bias, py::handle eps, py::handle centered,
                          py::handle weight_offset, py::handle out_dtype) {
  static const auto op = find_operator<RowNormOp>("foldnorm::row_norm");
  PlainArguments read;
  const Tensor x = read.tensor(input);
  const MaybeTensor added = read.optional(&PlainArguments::tensor, residual);
  const at::DimVector sizes = read.integers(shape);
  const MaybeTensor scale = read.optional(&PlainArguments::tensor, weight);
  const MaybeTensor shift = read.optional(&PlainArguments::tensor, bias);
  const auto epsilon = read.optional(&PlainArguments::number, eps);
  const bool is_centered = read.flag(centered);
  const double offset = read.number(weight_offset);
  const MaybeDType dtype = read.optional(&PlainArguments::dtype, out_dtype);
  return call_if_plain(read, [&] {
    return op.call(x, added, c10::fromIntArrayRefSlow(sizes), scale, shift, epsilon, is_centered,
                   offset, dtype);
  });
}

py::object enter_tanimoto(py::handle x, py::handle y, py::handle dim, py::handle eps,
                          py::handle keepdim, py::handle exact) {
  static const auto op = find_operator<TanimotoOp>("foldnorm::tanimoto");
  PlainArguments read;
  const Tensor first = read.tensor(x);
  const Tensor second = read.tensor(y);
  const auto summed = read.optional(&PlainArguments::integers, dim);
  const double epsilon = read.number(eps);
  const bool keeps = read.flag(keepdim);
  const bool is_exact = read.flag(exact);
  return call_if_plain(read, [&] {
    return op.call(first, second, summed ? at::OptionalIntArrayRef(*summed) : std::nullopt, epsilon,
                   keeps, is_exact);
  });
}

void move_tensor(const Tensor& source, const MaybeTensor& destination) {
  TORCH_CHECK(source.is_contiguous() &&
                  (!destination ||
                   (destination->is_contiguous() && destination->nbytes() == source.nbytes() &&
                    destination->device() == source.device())),
              "foldnorm: move_bytes needs contiguous tensors of one size on one device");
  move_bytes(source.const_data_ptr(), destination ? destination->mutable_data_ptr() : nullptr,
             source.nbytes(), context_for(source));
}

}  // namespace

PYBIND11_MODULE(foldnorm_binding, module) {
  module.def("row_norm", enter_row_norm);
  module.def("tanimoto", enter_tanimoto);
  module.def("move_bytes", torch::wrap_pybind_function(move_tensor));
  module.def("start_plan_log", PlanLog::start);
  module.def("stop_plan_log", PlanLog::stop);
  module.def("build_info", [] {
    const BuildInfo info = build_info();
    return std::tuple(info.cuda_version, info.cuda_architectures, info.cpu_instruction_set);
  });
}

}  // namespace foldnorm::binding
