// A child of `fork` has its parent's objects, but none of their threads.
#pragma once

#include <unistd.h>

namespace bitmill::detail {

/// Deletes an object only in the process that made it. In a child, its destructor would wait for those threads forever.
struct DeleteInOwnProcess {
  pid_t process = getpid();

  template <class T>
  void operator()(T* object) const {
    if (getpid() == process) delete object;
  }
};

}  // namespace bitmill::detail
