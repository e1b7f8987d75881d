#include "python/native/devices.h"

#include <nanobind/nanobind.h>

#include <map>
#include <utility>

#include "base/error.h"
#include "python/native/unlocked.h"

namespace bitmill::python {
namespace {

struct Registry {
  std::map<std::string, const OpenDevice*> by_name;
  /// By the full name and, for a CPU, the threads. None is closed, so `set_threads` must come back to the same ones.
  std::map<std::pair<std::string, int>, const OpenDevice*> all;
  std::map<int, const OpenDevice*> by_place;
  int threads = 0;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

Context open_context(const std::string& name, int threads) {
  const Unlocked unlocked;
  return Context(name, threads);
}

}  // namespace

const OpenDevice& device_named(const std::string& name) {
  auto& by_name = registry().by_name;
  if (const auto found = by_name.find(name); found != by_name.end()) return *found->second;
  const int threads = registry().threads;
  const Context context = open_context(name, threads);
  // Options such as cuda:sm_80 are not part of the name that a context gives, yet make another device.
  const std::string full = name.find(':') == std::string::npos ? context.device() : name;
  const OpenDevice*& device = registry().all[{full, full.starts_with("cpu") ? threads : 0}];
  if (device == nullptr) {
    const int place = full.starts_with("cuda") ? std::stoi(context.device().substr(5)) : kOnHost;
    // Never freed: at exit the driver may be gone, and after a fork the pool's threads are.
    device = new OpenDevice{context, full, place, full.starts_with("sim") || full.starts_with("metal")};
  }
  return *(by_name[name] = device);
}

const OpenDevice& device_at(int place) {
  auto& by_place = registry().by_place;
  if (const auto found = by_place.find(place); found != by_place.end()) return *found->second;
  const OpenDevice& device = device_named(name_of_place(place));
  return *(by_place[place] = &device);
}

void set_threads(int count) {
  if (count < 0) fail(ErrorKind::invalid_argument, "the number of threads is {}, and must not be negative", count);
  if (count == registry().threads) return;
  registry().threads = count;
  registry().by_place.erase(kOnHost);
  std::erase_if(registry().by_name, [](const auto& entry) { return entry.second->name.starts_with("cpu"); });
}

std::string name_of_place(int place) { return place == kOnHost ? "cpu" : fmt::format("cuda:{}", place); }

}  // namespace bitmill::python
