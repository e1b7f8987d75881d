#include "base/error.h"

#include <cstdio>
#include <cstdlib>

namespace bitmill {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args) {
  throw Error(kind, fmt::vformat(format, args));
}

void broken_invariant(const char* what, std::source_location where) {
  fmt::print(stderr, "bitmill: internal error at {}:{}: {}\n", where.file_name(), where.line(), what);
  std::abort();
}

}  // namespace bitmill
