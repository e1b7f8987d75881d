// The ops that treat each row alone.
#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/cpu_weights.h"

namespace bitmill::cpu {
namespace {

struct RowScratch {
  float* values;
  RowScratch(Carver& carver, int64_t cols) : values(carver.take<float>(cols)) {}
};

struct RopeScratch {
  float* row;
  float* cosines;
  float* sines;

  RopeScratch(Carver& carver, const Rope& op)
      : row(carver.take<float>(op.x.cols)),
        cosines(carver.take<float>(op.head_dim + kMaxLanes)),
        sines(carver.take<float>(op.head_dim + kMaxLanes)) {}
};

struct EmbedScratch {
  float* decoded;
  std::byte* tile;

  EmbedScratch(Carver& carver, const CpuWeights& table)
      : decoded(carver.take<float>(kChunkCols * kMaxLanes)),
        tile(carver.take<std::byte>(table.scratch_bytes(table.parts()[0], 1))) {}
};

/// Writes `count` rows of the table from `id` on, all of one tile, to y from `row` on.
void embed_rows(const Embed& op, const Context& context, int thread, int64_t id, int64_t count, int64_t row) {
  const CpuWeights& table = weights_of(op.table);
  const CpuWeights::Part& part = table.parts()[0];
  const int64_t lanes = part.format.lanes;
  const EmbedScratch scratch = context.carve_for_thread<EmbedScratch>(thread, table);
  const std::byte* chunk = table.tiles(part, op.table.expert, id / lanes, 1, scratch.tile);
  const float scale = table.scale(part, op.table.expert);
  for (int64_t first = 0; first < op.y.cols; first += kChunkCols, chunk += part.format.chunk_bytes) {
    context.kernels.decode(part.format, chunk, chunk_cols(table.padded_cols(), first), scratch.decoded);
    const int cols = chunk_cols(op.y.cols, first);
    for (int64_t i = 0; i < count; ++i) {
      const float* lane = scratch.decoded + id % lanes + i;
      float values[kChunkCols];
      for (int col = 0; col < cols; ++col) values[col] = lane[col * lanes] * scale * op.scale;
      context.kernels.convert({values}, row_of(op.y, row + i).from(first), cols);
    }
  }
}

}  // namespace

ScratchSize scratch_size(const Embed& op) { return {.each_thread = measure<EmbedScratch>(weights_of(op.table))}; }
ScratchSize scratch_size(const Norm& op) { return {.each_thread = measure<RowScratch>(op.x.cols)}; }
ScratchSize scratch_size(const Softmax& op) { return {.each_thread = measure<RowScratch>(op.x.cols)}; }
ScratchSize scratch_size(const Rope& op) { return {.each_thread = measure<RopeScratch>(op)}; }

void execute(const Embed& op, Context& context) {
  const int64_t rows = op.table.weights->shape().rows;
  const int64_t lanes = context.kernels.shape.lanes;
  if (!op.ids) {
    context.for_each_row(ceil_div(rows, lanes), lanes * op.y.cols, [&](int64_t tile, int thread) {
      embed_rows(op, context, thread, tile * lanes, std::min(lanes, rows - tile * lanes), tile * lanes);
    });
    return;
  }
  context.for_each_row(op.y.rows, op.y.cols, [&](int64_t row, int thread) {
    int64_t id = element<int32_t>(op.ids, 0, row);
    if (id < 0 && op.earlier && -1 - id < op.earlier.cols) id = element<int32_t>(op.earlier, 0, -1 - id);
    if (context.check(id, rows)) {
      embed_rows(op, context, thread, id, 1, row);
    } else {
      clear(row_of(op.y, row), op.y.cols);
    }
  });
}

void execute(const GatherRows& op, Context& context) {
  context.for_each_row(op.y.rows, op.y.cols, [&](int64_t row, int /*thread*/) {
    const int64_t id = element<int32_t>(op.ids, 0, row);
    if (context.check(id, op.x.rows)) {
      context.kernels.convert(row_of(op.x, id), row_of(op.y, row), op.y.cols);
    } else {
      clear(row_of(op.y, row), op.y.cols);
    }
  });
}

void execute(const Elementwise& op, Context& context) {
  constexpr int64_t kPiece = 16384;  // Long rows, such as logits, are shared out too.
  const int64_t pieces = ceil_div(op.y.cols, kPiece);
  context.for_each_row(op.y.rows * pieces, op.y.cols, [&](int64_t index, int /*thread*/) {
    const int64_t first = index % pieces * kPiece;
    context.kernels.elementwise(op, index / pieces, first, std::min(kPiece, op.y.cols - first));
  });
}

void execute(const Norm& op, Context& context) {
  context.for_each_row(op.x.rows, op.x.cols, [&](int64_t row, int thread) {
    context.kernels.norm(op, row, context.carve_for_thread<RowScratch>(thread, op.x.cols).values);
  });
}

void execute(const Softmax& op, Context& context) {
  context.for_each_row(op.x.rows, op.x.cols, [&](int64_t row, int thread) {
    context.kernels.softmax(op, row, context.carve_for_thread<RowScratch>(thread, op.x.cols).values);
  });
}

void execute(const Rope& op, Context& context) {
  const Kernels& kernels = context.kernels;
  context.for_each_row(op.x.rows, op.x.cols, [&](int64_t row, int thread) {
    const auto scratch = context.carve_for_thread<RopeScratch>(thread, op);
    kernels.angles(op.rotation, element<int32_t>(op.positions, 0, row), scratch.cosines, scratch.sines);
    kernels.convert(row_of(op.x, row), {scratch.row}, op.x.cols);
    for (int64_t first = 0; first < op.x.cols; first += op.head_dim) {
      kernels.rotate(op.rotation, scratch.cosines, scratch.sines, scratch.row + first);
    }
    kernels.convert({scratch.row}, row_of(op.y, row), op.x.cols);
  });
}

}  // namespace bitmill::cpu
