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
                                                .first_output = first_output,
                                                .outputs = matrix.rows,
                                                .panel_outputs = panel_outputs,
                                                .panels = ceil_div(matrix.rows, panel_outputs),
                                                .tile_bytes = format.tile_bytes(padded_cols_),
                                                .stored_tile_bytes = format.stored_tile_bytes(padded_cols_),
                                                .offset = expert_bytes_,
                                                .index = i});
    first_output += part.outputs;
    expert_bytes_ += checked_mul(part.panels, kPanelTiles * part.stored_tile_bytes);
  }
  for (const Matrix& matrix : source.parts) scales_.push_back(matrix.scale * matrix.format->code.unit);
}

void CpuWeights::own(const WeightSource& source, WeightArena& arena, ThreadPool& pool) {
  Buffer memory = arena.allocate(checked_mul(shape().experts, expert_bytes_));
  for (int64_t expert = 0; expert < shape().experts; ++expert) {
    for (const Part& part : parts_) {
      std::byte* out = memory.get() + expert * expert_bytes_ + part.offset;
      pool.run(part.panels * kPanelTiles,
               [&](int64_t tile, int /*thread*/) { repack(part, expert, tile, out + tile * part.stored_tile_bytes); });
      for (int64_t i = 0; source.consumed && i < (source.gated ? 2 : 1); ++i) {
        source.consumed(source.parts[expert * shape().parts + part.index + i]);
      }
    }
  }
  tiles_ = std::move(memory);
  source_ = {};
}

int64_t CpuWeights::scratch_bytes(const Part& part, int64_t count) const {
  if (part.format.has_codebook()) return count * part.tile_bytes + (tiles_ ? 0 : part.stored_tile_bytes);
  return tiles_ ? 0 : count * part.tile_bytes;
}

const std::byte* CpuWeights::stored_tiles(const Part& part, int64_t expert, int64_t first, int64_t count,
                                          std::byte* scratch) const {
  if (tiles_) return tiles_.get() + expert * expert_bytes_ + part.offset + first * part.stored_tile_bytes;
  for (int64_t i = 0; i < count; ++i) repack(part, expert, first + i, scratch + i * part.stored_tile_bytes);
  return scratch;
}

const std::byte* CpuWeights::tiles(const Part& part, int64_t expert, int64_t first, int64_t count,
                                   std::byte* scratch) const {
  if (!part.format.has_codebook()) return stored_tiles(part, expert, first, count, scratch);
  for (int64_t i = 0; i < count; ++i) {
    const std::byte* stored = stored_tiles(part, expert, first + i, 1, scratch + count * part.tile_bytes);
    kernels_.expand(part.format, stored, padded_cols_, scratch + i * part.tile_bytes);
  }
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
