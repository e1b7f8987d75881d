// Whether the ranks can go on. The first failure that any of them meets ends the work of all.
#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.h"

namespace bitmill::shards {

struct Patience {
  std::chrono::milliseconds meeting{25000};  // for all ranks to arrive
  std::chrono::milliseconds silence{10000};  // after which a rank counts as hung
};

/// For any thread.
class Health {
 public:
  /// Only the first cause is kept.
  void report(std::string cause) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::move(cause);
  }
  [[nodiscard]] std::optional<std::string> failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }
  void check() const {
    if (const auto cause = failure()) fail(ErrorKind::device, "{}", *cause);
  }

  /// Runs `body`. If that throws, it reports the error as that of `rank`, and throws the group's first.
  template <class Body>
  void guard(int rank, const Body& body) {
    try {
      return body();
    } catch (const std::exception& error) {
      report(fmt::format("rank {}: {}", rank, error.what()));
    }
    check();
  }

 private:
  mutable std::mutex mutex_;
  std::optional<std::string> failure_;
};

}  // namespace bitmill::shards
