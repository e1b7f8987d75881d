// What the machine, and any container around this process, let it use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace bitmill {

struct ContainerLimits {
  std::optional<int> cores;  // a share of a core counts as a whole one
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> memory_left;  // beside what all of the group's processes hold, but for cached files
};

/// The tightest limits on this process's control group and those above it, version 1 or 2. `root` holds proc and sys.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

struct HostMemory {
  int64_t available = 0;  // counts cached files, which the system gives back on demand; within `ulimit -v` and `-d`
  int64_t total = 0;
};

HostMemory host_memory(const std::filesystem::path& root = "/");

}  // namespace bitmill
