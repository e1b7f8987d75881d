// What every op runs with: kernels, threads and scratch memory.
#pragma once

#include <atomic>
#include <cstdint>

#include "backends/cpu/kernels.h"
#include "base/error.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "ops/device.h"

namespace bitmill::cpu {

/// Hands out consecutive arrays of scratch memory. One without memory only measures, so that an op can describe its
/// scratch once, in a constructor.
class Carver {
 public:
  Carver() = default;
  explicit Carver(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t first = used_;
    used_ += round_up(checked_mul(count, sizeof(T)), 128);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + first);
  }

  [[nodiscard]] int64_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  int64_t used_ = 0;
};

struct ScratchSize {
  int64_t shared = 0;
  int64_t each_thread = 0;
};

/// The bytes that `Layout(carver, args...)` takes.
template <class Layout, class... Args>
int64_t measure(const Args&... args) {
  Carver carver;
  [[maybe_unused]] const Layout layout(carver, args...);
  return carver.used();
}

class Context {
 public:
  Context(const Kernels& level_kernels, int threads) : kernels(level_kernels), pool(threads) {}

  const Kernels kernels;
  ThreadPool pool;

  /// Scratch memory only grows, and keeps nothing from one op to the next.
  void reserve(ScratchSize size);

  template <class Layout, class... Args>
  [[nodiscard]] Layout carve_shared(const Args&... args) const {
    Carver carver(shared_.get());
    return Layout(carver, args...);
  }

  template <class Layout, class... Args>
  [[nodiscard]] Layout carve_for_thread(int thread, const Args&... args) const {
    Carver carver(private_.get() + thread * size_.each_thread);
    return Layout(carver, args...);
  }

  /// Whether an index that an op read is in [0, end). If not, the device has faulted.
  bool check(int64_t index, int64_t end) {
    const bool inside = index >= 0 && index < end;
    if (!inside) faulted_ = true;
    return inside;
  }
  bool take_fault() { return faulted_.exchange(false); }

  /// Calls `body(row, thread)`, in tasks large enough to repay handing them out. `width` is the elements of a row.
  template <class Body>
  void for_each_row(int64_t rows, int64_t width, const Body& body) {
    constexpr int64_t kTaskElements = 8192;
    const int64_t step = ceil_div(kTaskElements, std::max<int64_t>(width, 1));
    pool.run(ceil_div(rows, step), [&](int64_t task, int thread) {
      for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row, thread);
    });
  }

 private:
  ScratchSize size_;
  Buffer shared_;
  Buffer private_;
  std::atomic<bool> faulted_ = false;
};

template <class T>
T& element(const Tensor& tensor, int64_t row, int64_t col) {
  return static_cast<T*>(tensor.data)[row * tensor.stride + col];
}

inline void clear(Row row, int64_t count) { std::fill_n(static_cast<char*>(row.data), count * size_of(row.dtype), 0); }

}  // namespace bitmill::cpu
