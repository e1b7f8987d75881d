// One GPU's primary context, which is the one that the CUDA runtime and PyTorch use, and the objects made in it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backends/cuda/driver.h"
#include "ops/device.h"

namespace bitmill::cuda {

using Owned = std::unique_ptr<void, std::function<void(Handle)>>;

class Context {
 public:
  /// While it lives, the context is current and a graph capture by the caller forbids no call.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    CaptureMode mode_ = CaptureMode::relaxed;
  };

  /// Throws unless the GPU and its driver can run the kernels.
  explicit Context(int ordinal);
  ~Context() { driver().release_context.attempt(device_); }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] int driver_version() const { return driver_version_; }
  [[nodiscard]] std::string card_name() const;
  [[nodiscard]] int attribute(DeviceAttribute which) const;

  // What these return must not outlive the context.
  [[nodiscard]] Owned own(Handle handle, const Function<Handle>& destroy) const;
  [[nodiscard]] Owned new_stream() const;
  [[nodiscard]] Owned new_event() const;
  /// Host memory that the GPU can reach at the same address.
  [[nodiscard]] Buffer allocate_pinned(int64_t bytes) const;
  /// The same for gigabytes. Throws `out_of_memory` if the system has too little, or will not pin it.
  [[nodiscard]] Buffer allocate_pinned_pages(int64_t bytes) const;

 private:
  int ordinal_;
  int device_ = 0;
  int driver_version_ = 0;
  Handle handle_ = nullptr;
};

}  // namespace bitmill::cuda
