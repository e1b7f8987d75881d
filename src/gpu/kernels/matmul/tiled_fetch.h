// The tiled matmul's two rings, and the warps that fill them.
#pragma once

#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/tiled_resources.h"

namespace bitmill::gpu {

/// A ring that one warp fills and those that multiply empty.
struct Pipe {
  int stages;
  int stage_bytes;
  Bytes memory;
  Mbarrier full;
  Mbarrier free;

  Pipe(KernelBuilder& k, int stage_count, int bytes, int alignment, int readers)
      : stages(stage_count),
        stage_bytes(bytes),
        memory(k.shared<uint8_t>(stages * bytes, alignment)),
        full(Mbarrier::allocate(k, stages)),
        free(Mbarrier::allocate(k, stages)) {
    k.when(k.thread_index() < stages, [&] {
      full[k.thread_index()].init(fetch_arrivals(k.target()));
      free[k.thread_index()].init(readers);
    });
  }

  [[nodiscard]] Bytes at(U32 stage) const { return memory + stage * stage_bytes; }

  void push(KernelBuilder& k, const RingCursor& cursor, Bytes from, int bytes, U32 count = 1,
            int64_t stride = 0) const {
    const U32 stage = cursor.stage();
    free[stage].await(cursor.parity() ^ 1);
    fetch(k, full[stage], at(stage), from, bytes, count, stride);
    cursor.advance();
  }

  /// Returns the next stage, once it is full.
  [[nodiscard]] U32 pop(const RingCursor& cursor) const {
    const U32 stage = cursor.stage();
    full[stage].await(cursor.parity());
    cursor.advance();
    return stage;
  }

  void release(KernelBuilder& k, U32 stage, Bool wanted = true) const {
    k.sync_warp();
    k.when((k.lane() == 0) & wanted, [&] { free[stage].arrive(); });
  }
};

// Each is the whole role of one warp.
void fetch_weights(KernelBuilder& k, const TiledProblem& p, const Pipe& pipe);
void fetch_activations(KernelBuilder& k, const TiledProblem& p, const TiledResources& r, const Pipe& pipe);

}  // namespace bitmill::gpu
