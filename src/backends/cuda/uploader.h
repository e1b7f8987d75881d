// Copies to the GPU through pinned buffers, so that the caller never waits for queued work and several threads can
// copy out of the page cache at once.
#pragma once

#include <deque>
#include <mutex>

#include "backends/cuda/context.h"

namespace bitmill::cuda {

class Uploader {
 public:
  Uploader(const Context& context, Handle stream) : context_(context), stream_(stream) {}

  /// The context is current.
  void upload(std::byte* to, const std::byte* from, int64_t bytes);

 private:
  struct Staging {
    Buffer memory;
    Owned copied;
  };
  struct Pool {
    int64_t bytes_each;
    std::deque<Staging> idle;  // in the order in which their copies end
  };

  Staging take(Pool& pool);

  const Context& context_;
  Handle stream_;
  std::mutex mutex_;
  Pool small_{64 << 10};
  Pool large_{4 << 20};
};

}  // namespace bitmill::cuda
