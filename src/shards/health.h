// Whether the ranks can go on. The first failure that any of them meets ends the work of all.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.h"

namespace bitmill::shards {

/// Times are counted in polls, which leaves out any in which the process was stopped.
inline constexpr std::chrono::milliseconds kPollTime{20};

struct Patience {
  std::chrono::milliseconds meeting{25000};   // for all ranks to arrive
  std::chrono::milliseconds joining{300000};  // for NCCL to connect them; it may have to compile its kernels
  std::chrono::milliseconds silence{10000};   // after which a rank's process counts as hung
  std::chrono::milliseconds stall{20000};     // after which its card does
  std::chrono::milliseconds unwinding{5000};  // for a card to move again once its sums are aborted

  /// How often a rank shows that its process and its card are alive.
  [[nodiscard]] std::chrono::milliseconds pulse() const { return std::min(silence / 10, stall / 20); }
};

inline double seconds(std::chrono::milliseconds time) { return std::chrono::duration<double>(time).count(); }

/// Of one rank. Each count only grows.
struct Progress {
  uint64_t sums_queued = 0;
  uint64_t sums_reached = 0;  // its card has done all that comes before them
  uint64_t markers_reached = 0;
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

  /// A count that is older than the one already known changes nothing.
  void note(int rank, const Progress& now) {
    const std::scoped_lock lock(mutex_);
    Progress& known = progress_[rank];
    known = {std::max(known.sums_queued, now.sums_queued), std::max(known.sums_reached, now.sums_reached),
             std::max(known.markers_reached, now.markers_reached)};
  }
  /// Of the ranks that have joined the group: on node 0 of all, and elsewhere of the node's own.
  [[nodiscard]] std::map<int, Progress> progress() const {
    const std::scoped_lock lock(mutex_);
    return progress_;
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
  std::map<int, Progress> progress_;
};

}  // namespace bitmill::shards
