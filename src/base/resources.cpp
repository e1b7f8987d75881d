#include "base/resources.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "base/parallel.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

/// 0 if the file is missing, or says "max" or -1 for no limit.
int64_t positive_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file ? std::max<int64_t>(number, 0) : 0;
}

/// From a file of lines such as "MemAvailable:  1024 kB".
std::optional<int64_t> listed_bytes(const fs::path& path, const std::string& key, int64_t unit = 1024) {
  std::ifstream file(path);
  int64_t count = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> count) return count * unit;
  }
  return std::nullopt;
}

template <class T>
void tighten(std::optional<T>& limit, int64_t value) {
  if (value > 0 && (!limit || value < *limit)) limit = static_cast<T>(value);
}

void read_group(const fs::path& group, ContainerLimits& limits) {
  const auto cores = [](int64_t quota, int64_t period) { return period > 0 ? ceil_div(quota, period) : 0; };
  tighten(limits.cores, cores(positive_number(group / "cpu.max"), positive_number(group / "cpu.max", 1)));
  tighten(limits.cores,
          cores(positive_number(group / "cpu.cfs_quota_us"), positive_number(group / "cpu.cfs_period_us")));
  for (const auto& [name, own, shared] :
       {std::array{"memory.max", "anon", "shmem"}, {"memory.limit_in_bytes", "total_rss", "total_shmem"}}) {
    const int64_t limit = positive_number(group / name);
    if (limit == 0) continue;
    const auto held = [&](const char* key) { return listed_bytes(group / "memory.stat", key, 1).value_or(0); };
    tighten(limits.memory_bytes, limit);
    tighten(limits.memory_left, std::max<int64_t>(limit - held(own) - held(shared), 1));
  }
}

/// What `ulimit -v` and `ulimit -d` leave. Both count memory that is mapped but never touched.
int64_t mappable_bytes() {
  int64_t left = INT64_MAX;
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= rlim_t{INT64_MAX}) continue;
    left = std::min(left, static_cast<int64_t>(limit.rlim_cur) - listed_bytes("/proc/self/status", key).value_or(0));
  }
  return left;
}

/// The hardware threads of one core share its multipliers and its path to memory, so they count once.
int allowed_cores() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >> siblings;
      cores.insert(siblings);
    }
    return static_cast<int>(cores.size());
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

ContainerLimits container_limits(const fs::path& root) {
  ContainerLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    fs::path group = root / "sys/fs/cgroup" / controllers;
    read_group(group, limits);
    for (const fs::path& name : fs::path(path).relative_path()) read_group(group /= name, limits);
  }
  return limits;
}

int usable_cores() {
  static const int cores = [] {
    const int allowed = std::max(1, allowed_cores());
    return std::min(allowed, container_limits().cores.value_or(allowed));
  }();
  return cores;
}

HostMemory host_memory(const fs::path& root) {
  const ContainerLimits limits = container_limits(root);
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t total = std::min(installed, limits.memory_bytes.value_or(installed));
  const int64_t unused = total - listed_bytes(root / "proc/self/status", "RssAnon:").value_or(0);
  const int64_t available = listed_bytes(root / "proc/meminfo", "MemAvailable:").value_or(total);
  return {std::max<int64_t>(0, std::min({available, unused, limits.memory_left.value_or(total), mappable_bytes()})),
          total};
}

}  // namespace bitmill
