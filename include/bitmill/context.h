// A device, and the stream on which ops run.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "bitmill/error.h"

namespace bitmill {

namespace detail {
struct Access;
struct ContextState;
}  // namespace detail

/// Copies are cheap and share the device, which stays open while any copy, weight, cache or allocation lives.
/// Safe to use from several threads. On a GPU, ops are queued in order and may finish after they return.
class BITMILL_API Context {
 public:
  /// `device` is auto, cuda[:N], metal, cpu, ref or sim. `threads` is for cpu, where 0 means every core.
  explicit Context(std::string_view device = "auto", int threads = 0);

  /// Never "auto".
  [[nodiscard]] std::string device() const;
  /// The same device, with its ops on the caller's CUDA stream; null is the default stream. Other devices ignore it.
  [[nodiscard]] Context on_stream(void* stream) const;

  /// Device memory, aligned to 256 bytes. Ops take the caller's own memory just as well.
  [[nodiscard]] std::shared_ptr<void> allocate(int64_t bytes) const;
  /// Both synchronize first, and return when the copy is done.
  void upload(void* to, const void* from, int64_t bytes) const;
  void download(void* to, const void* from, int64_t bytes) const;
  /// Waits for the stream. Throws, once, if an op on this device has met a token or expert id out of range.
  void synchronize() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ContextState> state_;
  std::optional<void*> stream_;
};

}  // namespace bitmill
