#include "backends/devices.h"

#include <array>
#include <charconv>
#include <cstdio>
#include <string>

#include "backends/cpu/cpu_device.h"
#include "backends/cuda/cuda_device.h"
#include "backends/metal/metal_device.h"
#include "backends/metal/probe.h"
#include "backends/ref/ref_device.h"
#include "backends/sim/sim_device.h"
#include "base/error.h"

namespace bitmill {
namespace {

struct Request {
  std::string option;  // what follows the colon
  int threads = 0;
  bool automatic = false;
};

/// A number, "sm_80", or both with a colon between; or "apple".
CudaOptions cuda_options(std::string_view text) {
  if (text == "apple") return {.apple_kernels = true};
  CudaOptions options;
  std::string_view number = text;
  options.force_sm_80 = text == "sm_80" || text.ends_with(":sm_80");
  if (options.force_sm_80) number = text == "sm_80" ? "" : text.substr(0, text.rfind(':'));
  const char* end = std::to_address(number.end());
  const auto parsed = std::from_chars(std::to_address(number.begin()), end, options.ordinal);
  if (!number.empty() && (parsed.ec != std::errc() || parsed.ptr != end || options.ordinal < 0)) {
    fail(ErrorKind::invalid_argument, "'{}' does not name a GPU; write cuda:0, cuda:1 or cuda:0:sm_80", text);
  }
  return options;
}

std::unique_ptr<Device> open_cuda(const Request& request) {
  try {
    return make_cuda_device(cuda_options(request.option));
  } catch (const Error& error) {
    if (request.automatic && has_cuda_driver()) fmt::print(stderr, "warning: not using the GPU: {}\n", error.what());
    throw;
  }
}

/// This back end has not been run on Apple hardware, so `auto` takes it only once it has been seen to work here.
std::unique_ptr<Device> open_metal(const Request& request) {
  if (!request.automatic || !has_metal()) return make_metal_device();
  try {
    std::unique_ptr<Device> device = make_metal_device();
    metal::probe(*device);
    return device;
  } catch (const Error& error) {
    fmt::print(stderr, "warning: using the CPU and not Metal: {}\n", error.what());
    fail(ErrorKind::device, "{}", error.what());
  }
}

struct Backend {
  std::string_view name;
  bool takes_option;
  bool automatic;  // `auto` tries these in order
  std::unique_ptr<Device> (*open)(const Request&);
};

constexpr std::array kBackends{
    Backend{"cuda", true, true, open_cuda},
    Backend{"metal", false, true, open_metal},
    Backend{"cpu", true, true, [](const Request& r) { return make_cpu_device({r.threads, r.option}); }},
    Backend{"ref", false, false, [](const Request&) { return make_ref_device(); }},
    Backend{"sim", true, false, [](const Request& r) { return make_sim_device({.profile = r.option}); }},
};

std::unique_ptr<Device> open_fastest(int threads) {
  for (const Backend& backend : kBackends) {
    try {
      if (backend.automatic) return backend.open({.threads = threads, .automatic = true});
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::device && error.kind() != ErrorKind::unsupported) throw;
    }
  }
  fail(ErrorKind::device, "no device can be used");
}

}  // namespace

std::unique_ptr<Device> open_device(std::string_view name, int threads) {
  if (threads < 0) fail(ErrorKind::invalid_argument, "the number of threads is {}, and must not be negative", threads);
  if (name == "auto") return open_fastest(threads);
  const size_t colon = name.find(':');
  const bool has_option = colon != std::string_view::npos;
  const std::string option(has_option ? name.substr(colon + 1) : "");
  for (const Backend& backend : kBackends) {
    if (backend.name == name.substr(0, colon) && (!has_option || (backend.takes_option && !option.empty()))) {
      return backend.open({option, threads});
    }
  }
  fail(ErrorKind::invalid_argument, "unknown device '{}'; use auto, cuda[:N], metal, cpu[:LEVEL], ref or sim[:PROFILE]",
       name);
}

}  // namespace bitmill
