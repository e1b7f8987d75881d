// Work without the GIL.
//
// While Python exits, it ends any other thread that asks for the GIL, by unwinding that thread's stack. Through C++
// destructors that aborts the process. So such a thread sleeps until the process is gone, as it does from Python 3.14
// on.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

namespace bitmill::python {

/// Releases the GIL for as long as it lives.
class Unlocked {
 public:
  Unlocked() = default;
  ~Unlocked() {
    unless_ended([&] { PyEval_RestoreThread(state_); });
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

  /// Calls `body` with the GIL, on this thread or another.
  template <class Body>
  auto with_gil(const Body& body) const {
    if (python_was_running_ && Py_IsInitialized() == 0) sleep_forever();
    struct Held {
      PyGILState_STATE before;
      ~Held() { PyGILState_Release(before); }
    };
    const Held held{unless_ended([] { return PyGILState_Ensure(); })};
    return unless_ended(body);
  }

 private:
  [[noreturn]] static void sleep_forever() {
    while (true) pause();
  }

  template <class Body>
  static auto unless_ended(const Body& body) -> decltype(body()) {
#ifdef __GLIBCXX__
    try {
      return body();
    } catch (const abi::__forced_unwind&) {
      sleep_forever();
    }
#else
    return body();
#endif
  }

  bool python_was_running_ = Py_IsInitialized() != 0;  // if not, this is the thread that ends it
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace bitmill::python
