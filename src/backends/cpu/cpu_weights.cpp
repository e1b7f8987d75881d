#include "backends/cpu/cpu_weights.h"

#include "base/sizes.h"

namespace bitmill::cpu {

CpuWeights::CpuWeights(const Device& device, const Kernels& kernels, const WeightSource& source)
    : Weights(device, shape_of(source)),
      kernels_(kernels),
      padded_cols_(round_up(shape().cols, kUnitCols)),
      source_(source.parts) {
  const int64_t panel_outputs = source.gated ? kernels.shape.lanes : kernels.panel_rows();
  int64_t first_output = 0;
  for (int64_t i = 0; i < (source.gated ? 1 : shape().parts); ++i) {
    const Matrix& matrix = source.parts[i];
    const TileFormat format(*matrix.format, kernels.shape);
    const Part& part = parts_.emplace_back(Part{.format = format,
                                                .scale = matrix.scale * matrix.format->code.unit,
                                                .first_output = first_output,
                                                .outputs = matrix.rows,
                                                .panel_outputs = panel_outputs,
                                                .panels = ceil_div(matrix.rows, panel_outputs),
                                                .panel_bytes = kPanelTiles * format.tile_bytes(padded_cols_),
                                                .offset = expert_bytes_,
                                                .index = i});
    first_output += part.outputs;
    expert_bytes_ += checked_mul(part.panels, part.panel_bytes);
  }
}

void CpuWeights::own(const WeightSource& source, WeightArena& arena, ThreadPool& pool) {
  Buffer tiles = arena.allocate(checked_mul(shape().experts, expert_bytes_));
  for (int64_t expert = 0; expert < shape().experts; ++expert) {
    for (const Part& part : parts_) {
      std::byte* out = tiles.get() + expert * expert_bytes_ + part.offset;
      pool.run(part.panels,
               [&](int64_t panel, int /*thread*/) { panels(part, expert, panel, 1, out + panel * part.panel_bytes); });
      for (int64_t i = 0; source.consumed && i < (source.gated ? 2 : 1); ++i) {
        source.consumed(source.parts[expert * shape().parts + part.index + i]);
      }
    }
  }
  tiles_ = std::move(tiles);
  source_ = {};
}

const std::byte* CpuWeights::panels(const Part& part, int64_t expert, int64_t first, int64_t count,
                                    std::byte* scratch) const {
  for (int64_t i = 0; borrowed() && i < count * kPanelTiles; ++i) {
    repack(part, expert, first * kPanelTiles + i, scratch + i * part.panel_bytes / kPanelTiles);
  }
  return borrowed() ? scratch : tile(part, expert, first * kPanelTiles, nullptr);
}

const std::byte* CpuWeights::tile(const Part& part, int64_t expert, int64_t index, std::byte* scratch) const {
  if (!borrowed()) return tiles_.get() + expert * expert_bytes_ + part.offset + index * part.panel_bytes / kPanelTiles;
  repack(part, expert, index, scratch);
  return scratch;
}

void CpuWeights::repack(const Part& part, int64_t expert, int64_t tile, std::byte* out) const {
  const int64_t sides = shape().gated ? 2 : 1;
  const Matrix& matrix = source_[expert * shape().parts + part.index + tile % sides];
  const int64_t lanes = part.format.lanes;
  const int64_t first = std::min(tile / sides * lanes, matrix.rows);
  kernels_.repack(part.format, matrix.row_range(first, std::min(lanes, matrix.rows - first)), out);
}

}  // namespace bitmill::cpu
