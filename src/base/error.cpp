#include "base/error.h"

#include <cstdio>
#include <cstdlib>

#include "base/printable.h"

namespace bitmill {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args) {
  // Messages quote names from files, which may hold anything.
  throw Error(kind, printable(fmt::vformat(format, args), 2000));
}

void broken_invariant(const char* what, std::source_location where) {
  fmt::print(stderr, "bitmill: internal error at {}:{}: {}\n", where.file_name(), where.line(), what);
  std::abort();
}

}  // namespace bitmill
