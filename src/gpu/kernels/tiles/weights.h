// Weights on a GPU.
#pragma once

#include <optional>
#include <vector>

#include "base/sizes.h"
#include "gpu/kernels/plan.h"
#include "gpu/kernels/tiles/layout.h"
#include "ops/weights.h"

namespace bitmill::gpu {

constexpr int kRowScaleBytes = 4 * kTileRows;  // for a row of tiles

/// Adjacent outputs whose weights have one format.
struct Segment {
  /// Device addresses. Tiles lie in stream 0. A gated tile has eight gate rows above the same eight up rows, so that
  /// a lane holds both; in the file layout the up rows follow all the gate rows.
  Matrix matrix;
  std::optional<TileLayout> tiles;  // absent: in the file layout
  bool gated = false;
  int64_t experts = 1;
  int64_t first_output = 0;
  bool transient = false;                 // the tiles are written by an earlier kernel of the same op
  const std::byte* row_scales = nullptr;  // see row_scales.h; null if the tiles need none
  /// In the file layout, each expert's `Matrix::scale`, if they differ. Both the host and kernels can read them.
  const float* expert_scales = nullptr;

  [[nodiscard]] int64_t outputs() const { return gated ? matrix.rows / 2 : matrix.rows; }
  [[nodiscard]] int64_t row_tiles() const { return ceil_div(matrix.rows, kTileRows); }
  [[nodiscard]] int64_t row_tile_bytes() const { return int64_t{tiles->k_tiles(matrix.cols)} * tiles->bytes(); }
  [[nodiscard]] int64_t expert_tile_bytes() const { return row_tiles() * row_tile_bytes(); }

  [[nodiscard]] Segment expert(int64_t index) const {
    Segment one = *this;
    one.experts = 1;
    if (tiles) {
      one.matrix.streams[0] += index * expert_tile_bytes();
      if (row_scales != nullptr) one.row_scales += index * row_tiles() * kRowScaleBytes;
    } else {
      one.matrix = matrix.row_range(index * matrix.rows, matrix.rows);
      if (expert_scales != nullptr) one.matrix.scale = expert_scales[index];
    }
    return one;
  }
};

class GpuWeights : public Weights {
 public:
  GpuWeights(const Device& device, WeightShape shape, std::vector<Segment> segments)
      : Weights(device, shape), segments_(std::move(segments)) {}

  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }

 private:
  std::vector<Segment> segments_;
};

inline const std::vector<Segment>& segments_of(const WeightView& view) {
  return static_cast<const GpuWeights&>(*view.weights).segments();
}

/// Makes tiles at `to` from rows in the file layout on the device. With `up`, they are gated.
void lower_repack(const Matrix& rows, const Matrix* up, const TileLayout& layout, std::byte* to, Plan& plan);

}  // namespace bitmill::gpu
