// Gives the FPS parser's findings to Python.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "fingerprints/fps_parser.h"

namespace foldnorm::binding {

struct FpsTexts {
  pybind11::list ids;
  pybind11::dict headers;  // its keys are the different (key, value), in the file's order

  static pybind11::str decoded(std::string_view text, const char* what) {
    PyObject* result =
        PyUnicode_DecodeUTF8(std::to_address(text.begin()), std::ssize(text), nullptr);
    if (result != nullptr) return pybind11::reinterpret_steal<pybind11::str>(result);
    if (PyErr_ExceptionMatches(PyExc_UnicodeError) == 0) throw pybind11::error_already_set();
    PyErr_Clear();
    throw std::invalid_argument(std::string(what) + " is not UTF-8; save the file as UTF-8");
  }

  void header(std::string_view key, std::string_view value) {
    headers[pybind11::make_tuple(decoded(key, "the header"), decoded(value, "the header"))] =
        pybind11::none();
  }

  void id(std::string_view text) {
    ids.append(text.empty() ? pybind11::str(std::to_string(ids.size())) : decoded(text, "the id"));
  }
};

inline void add_fps_parser(pybind11::module_& module) {
  using Parser = FpsParser<FpsTexts>;
  pybind11::class_<Parser>(module, "FpsParser", pybind11::module_local())
      .def(pybind11::init())
      // It hands over each block's fingerprints, since a growing vector would hold them twice.
      .def("feed",
           [](Parser& parser, std::string_view text) {
             parser.packed.clear();
             parser.feed(text);
             return pybind11::bytes(reinterpret_cast<const char*>(parser.packed.data()),
                                    parser.packed.size());
           })
      .def_property_readonly("line", &Parser::line)
      .def_property_readonly("num_bits", &Parser::bits)
      .def_property_readonly("ids", [](const Parser& parser) { return parser.listener.ids; })
      .def_property_readonly("headers",
                             [](const Parser& parser) { return parser.listener.headers; });
}

}  // namespace foldnorm::binding
