// Fork-join on long-lived threads, for work that is measured in microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace bitmill {

/// Each thread starts on its own run of consecutive tasks, so that it streams through memory, and then takes tasks
/// from the far end of the others' runs. A job ends when its tasks have ended, not when every thread has reported in:
/// a thread that the system is not running holds nobody up unless it is in the middle of a task.
class ThreadPool {
 public:
  /// The thread that calls `run` counts as one.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int threads() const { return static_cast<int>(runs_.size()); }

  /// Calls `body(task, thread)` for each task in [0, count), and returns when all have ended. `body` must not throw.
  /// One thread at a time may call this.
  template <class Body>
  void run(int64_t count, const Body& body) {
    dispatch(count, {&body, [](const void* erased, int64_t task, int thread) {
                       (*static_cast<const Body*>(erased))(task, thread);
                     }});
  }

 private:
  static constexpr int kCacheLine = 128;  // Apple's line, and the pair of lines that Intel fetches together

  struct Job {
    const void* body = nullptr;
    void (*call)(const void* body, int64_t task, int thread) = nullptr;
  };

  /// The tasks that one thread has left: the first in the low half, the end in the high half.
  struct alignas(kCacheLine) Run {
    std::atomic<uint64_t> bounds = 0;
  };

  /// A number that threads wait on, first spinning and then asleep.
  struct alignas(kCacheLine) Signal {
    std::atomic<int64_t> value = 0;
    std::atomic<int> sleepers = 0;
    std::mutex mutex;
    std::condition_variable changed;

    void wake();
  };

  template <class Predicate>
  void await(Signal& signal, Predicate ready) const;
  void dispatch(int64_t count, Job job);
  void serve(int thread);
  void work(int thread);
  void stop();

  std::vector<Run> runs_;
  bool crowded_;  // more threads than cores
  Job job_;
  Signal started_;     // the number of jobs so far, or -1 to stop
  Signal unfinished_;  // tasks
  std::vector<std::thread> helpers_;
};

}  // namespace bitmill
