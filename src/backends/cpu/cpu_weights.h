// Weights as panels of tiles. Prepared weights are repacked once; borrowed ones a few panels at a time, as they are
// used.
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
    float scale;
    int64_t first_output;
    int64_t outputs;
    int64_t panel_outputs;
    int64_t panels;
    int64_t panel_bytes;
    int64_t offset;  // within an expert, in bytes
    int64_t index;
  };

  /// Borrows the matrices, until `own` is called.
  CpuWeights(const Device& device, const Kernels& kernels, const WeightSource& source);
  void own(const WeightSource& source, WeightArena& arena, ThreadPool& pool);

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  [[nodiscard]] int64_t padded_cols() const { return padded_cols_; }
  [[nodiscard]] bool borrowed() const { return !tiles_; }

  // Borrowed weights are repacked into `scratch`.
  const std::byte* panels(const Part& part, int64_t expert, int64_t first, int64_t count, std::byte* scratch) const;
  const std::byte* tile(const Part& part, int64_t expert, int64_t index, std::byte* scratch) const;

 private:
  void repack(const Part& part, int64_t expert, int64_t tile, std::byte* out) const;

  const Kernels& kernels_;
  int64_t padded_cols_;
  int64_t expert_bytes_ = 0;
  std::vector<Part> parts_;
  std::vector<Matrix> source_;
  Buffer tiles_;
};

inline const CpuWeights& weights_of(const WeightView& view) { return static_cast<const CpuWeights&>(*view.weights); }

}  // namespace bitmill::cpu
