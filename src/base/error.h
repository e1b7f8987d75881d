// Bad input throws a typed error; only a broken invariant aborts.
#pragma once

#include <fmt/core.h>

#include <source_location>

#include "bitmill/error.h"

namespace bitmill {

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> format, const Args&... args) {
  throw_error(kind, format, fmt::make_format_args(args...));
}

/// Aborts, naming the line. For states that no input can bring about.
[[noreturn]] void broken_invariant(const char* what, std::source_location where = std::source_location::current());

inline void invariant(bool holds, const char* what, std::source_location where = std::source_location::current()) {
  if (!holds) broken_invariant(what, where);
}

}  // namespace bitmill
