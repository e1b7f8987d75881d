// Matmuls that read weights in their file layout: those that the caller owns, and f32 ones, which are never tiled.
#pragma once

#include "gpu/kernels/plan.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

/// `first` is the first expert, with device addresses; the others follow it without a gap. A gated matrix has all its
/// gate rows, then all its up rows.
struct FileWeights {
  Matrix first;
  int64_t experts = 1;
  bool gated = false;
};

// Both ignore `op.w`, and compute in f32.

/// Any format, and all that a Matmul can ask. Reads the weights once for every few rows, so it suits few.
void lower_file_matvec(const Matmul& op, const FileWeights& weights, Plan& plan);

/// Up to this many rows it is faster than the f32 matmul, or than repacking.
int64_t most_file_matvec_rows(const Matrix& matrix, const Target& target);

/// F32 weights and many rows, without expert ids.
void lower_f32_matmul(const Matmul& op, const FileWeights& weights, Plan& plan);

}  // namespace bitmill::gpu
