// Coarse parallel work on short-lived threads, for loading and compiling. CPU kernels use a thread pool instead.
#pragma once

#include <cstdint>
#include <functional>

namespace bitmill {

/// The physical cores that this process may use, given its affinity and any container quota.
int usable_cores();

/// Calls `body(i)` for each i in [0, count), in any order, and rethrows the first exception.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body, int threads = usable_cores());

}  // namespace bitmill
