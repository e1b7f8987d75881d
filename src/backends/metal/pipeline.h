// From kernels to Metal's pipelines, and from launches to what a compute encoder is told.
#pragma once

#include "backends/gpu/runtime.h"
#include "backends/metal/memory.h"

namespace bitmill::metal {

/// Compiles the kernel's MSL. A failure's message has the compiler's log.
std::unique_ptr<gpu::LoadedKernel> compile(Id device, const gpu::ir::Kernel& kernel);

/// Launches with GPU addresses in their arguments, and the buffers that those lie in.
class Chain {
 public:
  Chain(std::vector<gpu::Launch> launches, const Memory& memory);

  /// The encoder is serial, so each launch sees all that the earlier ones wrote.
  void encode(Id encoder) const;

 private:
  std::vector<gpu::Launch> launches_;
  std::vector<SharedRegion> regions_;
  std::vector<Id> read_only_;
  std::vector<Id> writable_;
};

}  // namespace bitmill::metal
