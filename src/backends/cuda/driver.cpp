#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace bitmill::cuda {

static_assert(sizeof(DependentLaunch) == 72 && sizeof(LaunchConfig) == 56 && sizeof(PoolProperties) == 88);

void* driver_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

void* find_symbol(const char* name) {
  if (driver_library() == nullptr) {
    fail(ErrorKind::device,
         "no NVIDIA driver: libcuda.so.1 cannot be loaded; install the driver, or use the device cpu");
  }
  return dlsym(driver_library(), name);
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
