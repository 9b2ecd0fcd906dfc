// The Python module. Its operators enter the dispatcher directly, which is about 2 µs quicker than
// torch.ops. They take only plain arguments, and return None for anything else (a tensor subclass,
// a tracing proxy, a wrong type), which Python then passes to torch.ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "foldnorm/build_info.h"
#include "foldnorm/floor.h"
#include "fps_reader.h"
#include "operators.h"
#include "plain_arguments.h"

namespace foldnorm::binding {
namespace {

namespace py = pybind11;

template <class Argument>
using Handle = py::handle;

// The pointer only brings the operator's signature.
template <class Result, class... Arguments>
void add_entry(py::module_& module, const char* name, Result (* /*signature*/)(Arguments...)) {
  const auto op = find_operator<Result(Arguments...)>(c10::str("foldnorm::", name).c_str());
  module.def(name, [op](Handle<Arguments>... given) -> py::object {
    PlainArguments plain;
    const std::tuple arguments{plain.read<Arguments>(given.ptr())...};
    if (!plain.all_plain()) return py::none();
    HANDLE_TH_ERRORS
    return py::cast([&] {
      const py::gil_scoped_release released;
      return std::apply([&](const auto&... each) { return op.call(each...); }, arguments);
    }());
    END_HANDLE_TH_ERRORS_PYBIND
  });
}

template <class Signature>
void add_entry(py::module_& module, const char* name) {
  add_entry(module, name, static_cast<Signature*>(nullptr));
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
  add_entry<RowNormOp>(module, "row_norm");
  add_entry<ChannelNormOp>(module, "channel_norm");
  add_entry<GroupNormOp>(module, "group_norm");
  add_entry<EvoNormSOp>(module, "evo_norm_s");
  add_entry<EvoNormBOp>(module, "evo_norm_b");
  add_entry<TanimotoOp>(module, "tanimoto");
  add_entry<TanimotoSumsOp>(module, "tanimoto_sums");
  add_entry<PairwiseTanimotoOp>(module, "pairwise_tanimoto");
  add_entry<OverlapLossOp>(module, "overlap_loss");
  add_fps_parser(module);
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
