// The Python module. Its operators enter the dispatcher directly, which is about 2 µs quicker than
// torch.ops. They take only plain arguments, and return None for anything else (a tensor subclass,
// a tracing proxy, a wrong type), which Python then passes to torch.ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "common/call_key.h"
#include "common/plain_arguments.h"
#include "fingerprints/fps_reader.h"
#include "foldnorm/build_info.h"
#include "foldnorm/floor.h"
#include "image_norm/operators.h"
#include "loss/operators.h"
#include "row_norm/conditioned/operators.h"
#include "row_norm/operators.h"
#include "tanimoto/operators.h"

namespace foldnorm::binding {
namespace {

namespace py = pybind11;

// Functions of Python's own kind, since pybind11 takes 0.4 µs to call one.
void add_function(py::module_& module, PyMethodDef& definition) {
  module.add_object(definition.ml_name,
                    py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr)));
}

// `kWhich` tells apart operators of one signature.
template <class Signature, int kWhich = 0>
class Entry;

template <class Result, class... Arguments, int kWhich>
class Entry<Result(Arguments...), kWhich> {
 public:
  static void add_to(py::module_& module, const char* name) {
    operator_.emplace(find_operator<Result(Arguments...)>(c10::str("foldnorm::", name).c_str()));
    // Through a function without parameters, which no compiler warns about.
    const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call));
    static PyMethodDef definition = {name, function, METH_FASTCALL};
    add_function(module, definition);
  }

 private:
  static PyObject* call(PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    if (count > Py_ssize_t{sizeof...(Arguments)}) Py_RETURN_NONE;
    // An optional argument that is left out at the end is None, as in every schema.
    const auto next = [&] { return count-- > 0 ? *given++ : Py_None; };
    PlainArguments plain;
    const std::tuple arguments{plain.read<Arguments>(next())...};
    if (!plain.all_plain()) Py_RETURN_NONE;
    const auto run = [&] {
      const py::gil_scoped_release released;
      return std::apply([](const auto&... each) { return operator_->call(each...); }, arguments);
    };
    return py::cast(run()).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  static inline std::optional<c10::TypedOperatorHandle<Result(Arguments...)>> operator_;
};

PyObject* call_key_or_none(PyObject* /*self*/, PyObject* x) {
  HANDLE_TH_ERRORS
  return py::cast(call_key(x)).release().ptr();
  END_HANDLE_TH_ERRORS
}

template <auto kMove>
void move_tensor(const Tensor& source, const MaybeTensor& destination) {
  check_dense("source", source);
  check_dense("destination", destination.value_or(Tensor()));
  TORCH_CHECK(source.is_contiguous() &&
                  (!destination ||
                   (destination->is_contiguous() && destination->nbytes() == source.nbytes() &&
                    destination->device() == source.device())),
              "foldnorm: move_bytes needs contiguous tensors of one size on one device");
  kMove(source.const_data_ptr(), destination ? destination->mutable_data_ptr() : nullptr,
        source.nbytes(), context_for(source));
}

}  // namespace

PYBIND11_MODULE(foldnorm_binding, module) {
  Entry<RowNormOp>::add_to(module, "row_norm");
  Entry<RowNormOfStreamOp>::add_to(module, "row_norm_of_stream");
  Entry<GatedRmsNormOp>::add_to(module, "gated_rms_norm");
  Entry<RotaryRmsNormOp>::add_to(module, "rotary_rms_norm");
  Entry<ChannelNormOp>::add_to(module, "channel_norm");
  Entry<GroupNormOp>::add_to(module, "group_norm");
  Entry<RunningNormOp>::add_to(module, "instance_norm");
  Entry<RunningNormOp, 1>::add_to(module, "batch_norm");
  Entry<EvoNormSOp>::add_to(module, "evo_norm_s");
  Entry<EvoNormBOp>::add_to(module, "evo_norm_b");
  Entry<TanimotoOp>::add_to(module, "tanimoto");
  Entry<TanimotoSumsOp>::add_to(module, "tanimoto_sums");
  Entry<PairwiseTanimotoOp>::add_to(module, "pairwise_tanimoto");
  Entry<OverlapLossOp>::add_to(module, "overlap_loss");
  add_fps_parser(module);
  static PyMethodDef key = {"call_key", call_key_or_none, METH_O};
  add_function(module, key);
  module.def("move_bytes", torch::wrap_pybind_function(move_tensor<move_bytes>));
  module.def("move_bytes_overlapping",
             torch::wrap_pybind_function(move_tensor<move_bytes_overlapping>));
  module.def("start_plan_log", PlanLog::start);
  module.def("stop_plan_log", PlanLog::stop);
  module.def("build_info", [] {
    const BuildInfo info = build_info();
    return std::tuple(info.cuda_version, info.cuda_architectures, info.cpu_instruction_set,
                      info.why_no_cuda);
  });
}

}  // namespace foldnorm::binding
