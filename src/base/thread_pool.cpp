#include "base/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/error.h"
#include "base/parallel.h"

namespace bitmill {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a sleeper takes tens of microseconds, so a thread stays up through the gaps between the ops of a step. For
// most of that time it offers its core to anyone else who can use it.
constexpr std::chrono::microseconds kSpinTime{30};
constexpr std::chrono::microseconds kYieldTime{1000};
constexpr int kPausesPerClockRead = 16;

constexpr uint64_t kOneAtTheEnd = uint64_t{1} << 32;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Returns the task, or -1 if none is left.
int64_t take(std::atomic<uint64_t>& bounds, bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (seen % kOneAtTheEnd < seen / kOneAtTheEnd) {
    if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - kOneAtTheEnd, std::memory_order_acquire)) {
      return static_cast<int64_t>(from_front ? seen % kOneAtTheEnd : seen / kOneAtTheEnd - 1);
    }
  }
  return -1;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(threads), crowded_(threads > usable_cores()) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorKind::out_of_memory, "cannot start {} threads ({}); ask for fewer", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  started_.value = -1;
  started_.wake();
  for (std::thread& helper : helpers_) helper.join();
}

// A sleeper counts itself and then reads the value; a waker writes the value and then reads the count. All four are
// sequentially consistent, so at least one side sees the other.
void ThreadPool::Signal::wake() {
  if (sleepers == 0) return;
  {
    const std::scoped_lock sleeper_is_waiting(mutex);
  }
  changed.notify_all();
}

template <class Predicate>
void ThreadPool::await(Signal& signal, Predicate ready) const {
  if (ready(signal.value)) return;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < (crowded_ ? kSpinTime : kYieldTime); waited = Clock::now() - start) {
    if (crowded_ || waited > kSpinTime) std::this_thread::yield();
    for (int i = 0; i < kPausesPerClockRead; ++i) {
      if (ready(signal.value)) return;
      pause_briefly();
    }
  }
  std::unique_lock lock(signal.mutex);
  ++signal.sleepers;
  signal.changed.wait(lock, [&] { return ready(signal.value); });
  --signal.sleepers;
}

void ThreadPool::dispatch(int64_t count, Job job) {
  if (count <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < count; ++task) job.call(job.body, task, 0);
    return;
  }
  invariant(static_cast<uint64_t>(count) < kOneAtTheEnd, "a job has fewer than 2^32 tasks");
  job_ = job;
  unfinished_.value.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t first = count * thread / threads();
    const uint64_t end = count * (thread + 1) / threads();
    runs_[thread].bounds.store(first + end * kOneAtTheEnd, std::memory_order_release);
  }
  ++started_.value;
  started_.wake();
  work(0);
  await(unfinished_, [](int64_t tasks) { return tasks == 0; });
}

void ThreadPool::serve(int thread) {
  for (int64_t seen = 0; seen >= 0;) {
    work(thread);
    await(started_, [&](int64_t jobs) { return jobs != seen; });
    seen = started_.value;
  }
}

// `job_` is read only after a task has been taken. That task keeps its job from ending, so a thread that arrives late
// either finds nothing or helps with the next job.
void ThreadPool::work(int thread) {
  int64_t done = 0;
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& bounds = runs_[(thread + step) % threads()].bounds;
    for (int64_t task = take(bounds, step == 0); task >= 0; task = take(bounds, step == 0)) {
      job_.call(job_.body, task, thread);
      ++done;
    }
  }
  if (done > 0 && unfinished_.value.fetch_sub(done) == done) unfinished_.wake();
}

}  // namespace bitmill
