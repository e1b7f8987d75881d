#include "python/native/devices.h"

#include <nanobind/nanobind.h>

#include <map>

#include "base/error.h"

namespace bitmill::python {
namespace {

struct Registry {
  std::map<std::string, const OpenDevice*> by_name;
  std::map<int, const OpenDevice*> by_place;
  int threads = 0;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

Context open_context(const std::string& name, int threads) {
  const nanobind::gil_scoped_release unlocked;
  return Context(name, threads);
}

}  // namespace

const OpenDevice& device_named(const std::string& name) {
  auto& by_name = registry().by_name;
  if (const auto found = by_name.find(name); found != by_name.end()) return *found->second;
  const Context context = open_context(name, registry().threads);
  // Options such as cuda:sm_80 are not part of the name that a context gives, yet make another device.
  const std::string full = name.find(':') == std::string::npos ? context.device() : name;
  const OpenDevice*& device = by_name[full];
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
