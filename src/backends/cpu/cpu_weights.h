// Weights as panels of tiles. Prepared weights are repacked once; borrowed ones a few panels at a time, as they are
// used. That is also when the indices of a codebook are expanded.
#pragma once

#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "base/thread_pool.h"

namespace bitmill::cpu {

class CpuWeights final : public Weights {
 public:
  /// Outputs that share a format: a part of the source, or gate and up together.
  struct Part {
    TileFormat format;
    int64_t first_output;
    int64_t outputs;
    int64_t panel_outputs;
    int64_t panels;
    int64_t tile_bytes;  // as the kernels read it
    int64_t stored_tile_bytes;
    int64_t offset;  // within an expert, in bytes
    int64_t index;
  };

  /// Borrows the matrices, until `own` is called.
  CpuWeights(const Device& device, const Kernels& kernels, const WeightSource& source);
  void own(const WeightSource& source, WeightArena& arena, ThreadPool& pool);

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  [[nodiscard]] const Kernels& kernels() const { return kernels_; }
  [[nodiscard]] int64_t padded_cols() const { return padded_cols_; }
  /// What the kernels' results must be multiplied by. In gated weights, side 1 is the up rows.
  [[nodiscard]] float scale(const Part& part, int64_t expert, int side = 0) const {
    return scales_[expert * shape().parts + part.index + side];
  }

  /// Consecutive tiles as the kernels read them: where they lie, or else made in `scratch`.
  const std::byte* tiles(const Part& part, int64_t expert, int64_t first, int64_t count, std::byte* scratch) const;
  /// The same, but a codebook's are not expanded.
  const std::byte* stored_tiles(const Part& part, int64_t expert, int64_t first, int64_t count,
                                std::byte* scratch) const;
  [[nodiscard]] int64_t scratch_bytes(const Part& part, int64_t count) const;

 private:
  void repack(const Part& part, int64_t expert, int64_t tile, std::byte* out) const;

  const Kernels& kernels_;
  int64_t padded_cols_;
  int64_t expert_bytes_ = 0;
  std::vector<Part> parts_;
  std::vector<float> scales_;  // of each matrix of the source
  std::vector<Matrix> source_;
  Buffer tiles_;
};

inline const CpuWeights& weights_of(const WeightView& view) { return static_cast<const CpuWeights&>(*view.weights); }

}  // namespace bitmill::cpu
