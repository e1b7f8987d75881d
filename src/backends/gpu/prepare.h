// Puts weights on the GPU.
#pragma once

#include "backends/gpu/launcher.h"
#include "gpu/kernels/tiles/weights.h"

namespace bitmill::gpu {

/// Uploads slabs of rows from several threads, and repacks each into tiles as it lands. F32 keeps its file layout.
/// For Apple kernels every format does, and each part is a segment: gate and up are two.
std::unique_ptr<Weights> prepare_weights(const Device& device, Launcher& launcher, const WeightSource& source);

/// The most that `prepare_weights` would allocate for that many of the experts.
int64_t prepared_bytes(const Runtime& runtime, const WeightSource& source, int64_t experts);

std::unique_ptr<Weights> borrow_weights(const Device& device, const WeightSource& source);

}  // namespace bitmill::gpu
