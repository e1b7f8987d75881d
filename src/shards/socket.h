// An open socket.
#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

namespace bitmill::shards {

class Socket {
 public:
  /// Takes a descriptor over, or -1.
  explicit Socket(int descriptor) : descriptor_(descriptor) {
    if (descriptor >= 0) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  [[nodiscard]] int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  /// False if the other end is gone.
  bool send(std::string_view bytes) const {  // NOLINT(modernize-use-nodiscard)
    while (!bytes.empty()) {
      const ssize_t sent = ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EINTR) return false;
      bytes.remove_prefix(sent < 0 ? 0 : sent);
    }
    return true;
  }

 private:
  int descriptor_;
};

}  // namespace bitmill::shards
