// The module's entry, and the Python exception for each kind of error.
#include "bitmill/bitmill.h"
#include "python/native/bindings.h"

namespace {

PyObject* exception_for(bitmill::ErrorKind kind) {
  using enum bitmill::ErrorKind;
  switch (kind) {
    case invalid_argument: return PyExc_ValueError;
    case bad_file: return PyExc_OSError;
    case unsupported: return PyExc_NotImplementedError;
    case out_of_memory: return PyExc_MemoryError;
    case network: return PyExc_ConnectionError;
    default: return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const bitmill::Error& error) {
    PyErr_SetObject(exception_for(error.kind()), bitmill::python::text_of(error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_native, m) {
  using namespace bitmill::python;
  nanobind::set_leak_warnings(false);  // A caller's caches may hold weights to the end, which is no fault.
  nanobind::register_exception_translator(translate);
  m.attr("version") = bitmill_version();
  m.def("set_threads", set_threads);
  bind_weights(m);
  bind_ops(m);
  bind_model(m);
}
