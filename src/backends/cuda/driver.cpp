#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace bitmill::cuda {

static_assert(sizeof(DependentLaunch) == 72 && sizeof(LaunchConfig) == 56 && sizeof(PoolProperties) == 88);

void* find_symbol(const char* name) {
  constexpr const char* kLibrary = "libcuda.so.1";
  static void* const library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorKind::device, "no NVIDIA driver: {} cannot be loaded; install the driver, or use the device cpu", kLibrary);
  }
  return dlsym(library, name);
}

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check(Status status, std::string_view doing) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().error_text.attempt(status, &text);
  fail(status == kOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::device, "the CUDA driver failed in {}: {} ({})",
       doing, text != nullptr ? text : "unknown error", status);
}

}  // namespace bitmill::cuda
