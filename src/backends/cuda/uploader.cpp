#include "backends/cuda/uploader.h"

#include <algorithm>
#include <cstring>

namespace bitmill::cuda {

Uploader::Staging Uploader::take(Pool& pool) {
  constexpr size_t kMostInFlight = 4;
  std::unique_lock lock(mutex_);
  const bool reuse = pool.idle.size() >= kMostInFlight ||
                     (!pool.idle.empty() && driver().query_event.attempt(pool.idle.front().copied.get()) != kNotReady);
  if (!reuse) {
    lock.unlock();
    return {context_.allocate_pinned(pool.bytes_each), context_.new_event()};
  }
  Staging oldest = std::move(pool.idle.front());
  pool.idle.pop_front();
  lock.unlock();
  driver().await_event(oldest.copied.get());
  return oldest;
}

void Uploader::upload(std::byte* to, const std::byte* from, int64_t bytes) {
  Pool& pool = bytes <= small_.bytes_each ? small_ : large_;
  for (int64_t at = 0; at < bytes; at += pool.bytes_each) {
    const int64_t count = std::min(pool.bytes_each, bytes - at);
    Staging staging = take(pool);
    std::memcpy(staging.memory.get(), from + at, count);
    driver().copy_to_device(to + at, staging.memory.get(), count, stream_);
    driver().record_event(staging.copied.get(), stream_);
    const std::scoped_lock lock(mutex_);
    pool.idle.push_back(std::move(staging));
  }
}

}  // namespace bitmill::cuda
