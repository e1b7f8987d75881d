// Matmuls for Apple GPUs. Both kernels read weights in their file layout, and compute in f32.
#pragma once

#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/weights/file_unit.h"

namespace bitmill::gpu::apple {

void lower_matmul(const Matmul& op, Plan& plan);

/// What both kernels bake in. Gated weights are two matrices, the arguments "w" and "up".
struct Product {
  FileLayout layout;
  TensorKind x;
  Epilogue epilogue;
  int slots = 0;            // of a token; 0 without expert ids
  bool x_per_pair = false;  // or else a token's slots share a row
  bool scales_by_expert = false;

  auto operator<=>(const Product&) const = default;

  [[nodiscard]] int matrices() const { return epilogue.gated ? 2 : 1; }
  [[nodiscard]] U32 x_row(U32 y_row) const { return slots == 0 || x_per_pair ? y_row : y_row / slots; }
  /// From sums that lack the tensor's scale to an element of y, or zero unless it is `real`.
  void finish(KernelBuilder& k, U32 row, U32 output, F32 sum, F32 up, U32 expert, Bool real = true) const;
};

/// The rows of x in one tile of the tiled kernel. Each weight is decoded once for all of them.
constexpr int kFewestTileTokens = 32;
constexpr int kMostTileTokens = 64;

// y has `rows` rows of `outputs`.
void launch_matvec(const Product& product, int64_t rows, int64_t outputs, Args args, Plan& plan);
/// `groups` is null without expert ids, and otherwise has blocks of `tokens`.
void launch_tiled(const Product& product, int tokens, const ExpertGroups* groups, int64_t rows, int64_t outputs,
                  Args args, Plan& plan);

}  // namespace bitmill::gpu::apple
