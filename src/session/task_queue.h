// Work that one thread leaves for others, in order.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <utility>

namespace bitmill {

class TaskQueue {
 public:
  using Task = std::function<void()>;

  void push(Task task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

  /// Tasks that have not begun never will.
  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  /// Waits for a task and runs it. Returns false once the queue is closed.
  bool run_one() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
    if (closed_) return false;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    return true;
  }

  /// The same for all that are there, if any. Only for a queue with one reader.
  bool run_waiting() {
    std::unique_lock lock(mutex_);
    if (closed_ || tasks_.empty()) return !closed_;
    const std::deque<Task> tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const Task& task : tasks) task();
    return true;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool closed_ = false;
};

}  // namespace bitmill
