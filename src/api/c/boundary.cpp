#include "api/c/boundary.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <string_view>

namespace bitmill::c {
namespace {

/// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

bitmill_status report(bitmill_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

bitmill_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid_argument: return BITMILL_INVALID_ARGUMENT;
    case ErrorKind::bad_file: return BITMILL_BAD_FILE;
    case ErrorKind::unsupported: return BITMILL_UNSUPPORTED;
    case ErrorKind::out_of_memory: return BITMILL_OUT_OF_MEMORY;
    case ErrorKind::device: return BITMILL_DEVICE_ERROR;
    case ErrorKind::network: return BITMILL_NETWORK_ERROR;
  }
  return BITMILL_OTHER_ERROR;
}

}  // namespace

bitmill_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return report(BITMILL_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(BITMILL_OTHER_ERROR, error.what());
  } catch (...) {
    return report(BITMILL_OTHER_ERROR, "a callback threw an exception");
  }
}

void check_struct_size(size_t given, size_t own) {
  if (given < sizeof(size_t) || given % sizeof(size_t) != 0) {
    fail(ErrorKind::invalid_argument, "a struct has the size {}; start from its _INIT macro", given);
  }
  if (given > own) {
    fail(ErrorKind::unsupported,
         "a struct has the size {}, more than the {} of bitmill {}; start from its _INIT macro, "
         "or link the library that belongs to the header",
         given, own, BITMILL_VERSION);
  }
}

}  // namespace bitmill::c

const char* bitmill_last_error() { return bitmill::c::last_error.data(); }
const char* bitmill_version() { return BITMILL_VERSION; }
void bitmill_free(void* memory) { std::free(memory); }
