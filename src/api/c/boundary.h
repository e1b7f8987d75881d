// What every C function does: check its pointers, read its options, and turn an exception into a status.
#pragma once

#include <cstring>
#include <memory>

#include "base/error.h"
#include "bitmill/bitmill.h"

namespace bitmill::c {

/// Call it in a handler. Keeps the message for `bitmill_last_error`.
bitmill_status report_exception() noexcept;

template <class Body>
bitmill_status guarded(const Body& body) noexcept {
  try {
    body();
    return BITMILL_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorKind::invalid_argument, "{} is NULL", name);
  return pointer;
}

/// `*out` is NULL after a failure, so that the caller may free it either way.
template <class Handle, class Make>
bitmill_status create(Handle** out, const Make& make) noexcept {
  return guarded([&] {
    *required(out, "the place for the result") = nullptr;
    *out = std::make_unique<Handle>(make()).release();
  });
}

/// Throws unless a struct of `given` bytes can come from this version of the header or an earlier one.
void check_struct_size(size_t given, size_t own);

/// The fields that the caller's header does not know keep their defaults. For that, no struct ends in padding.
template <class Options>
Options read_options(const Options* given, Options defaults) {
  if (given == nullptr) return defaults;
  check_struct_size(given->size, sizeof(Options));
  std::memcpy(&defaults, given, given->size);
  return defaults;
}

}  // namespace bitmill::c
