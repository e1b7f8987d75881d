// The lock of a model. Where waiting for it would never end, it throws instead.
#pragma once

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "base/error.h"

namespace bitmill::detail {

class Turns {
 public:
  explicit Turns(bool survives_fork) : survives_fork_(survives_fork) {}

  void lock() {
    constexpr auto kInvalid = ErrorKind::invalid_argument;
    const pid_t process = getpid();
    if (process != first_process_ && !survives_fork_) {
      fail(kInvalid, "a model on a GPU cannot run in a child of fork; open it in the child");
    }
    if (const pid_t holder = holding_process_; holder != 0 && holder != process) {
      fail(kInvalid, "the model was running when this process was forked; open it again, or fork while it is idle");
    }
    if (holding_thread_ == std::this_thread::get_id()) {
      fail(kInvalid, "a callback cannot run the model that called it; wait until that call has returned");
    }
    mutex_.lock();
    holding_process_ = process;
    holding_thread_ = std::this_thread::get_id();
  }

  void unlock() {
    holding_thread_ = std::thread::id();
    holding_process_ = 0;
    mutex_.unlock();
  }

 private:
  bool survives_fork_;
  pid_t first_process_ = getpid();
  std::mutex mutex_;
  std::atomic<pid_t> holding_process_ = 0;
  std::atomic<std::thread::id> holding_thread_;
};

}  // namespace bitmill::detail
