// The parts of the module `bitmill._native`, which `_native.pyi` describes.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "bitmill/weight.h"
#include "python/native/devices.h"

namespace bitmill::python {

struct Prepared {
  const OpenDevice* device;
  Weight weight;
};

/// Text from a file or a model need not be valid UTF-8.
inline nanobind::str text_of(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (decoded == nullptr) throw nanobind::python_error();
  return nanobind::steal<nanobind::str>(decoded);
}

void bind_weights(nanobind::module_& m);
void bind_ops(nanobind::module_& m);
void bind_model(nanobind::module_& m);

}  // namespace bitmill::python
