#include "gpu/kernels/apple/attention.h"

#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu::apple {
namespace {

Vals<float> load_halves(const RowTile& rows, U32 row, U32 column, int count) {
  Vals<float> values;
  for (int i = 0; i < count; i += 8) {
    for (const U32& pair : rows.at(row, (column + i) * 2).as<uint32_t>().load(4)) {
      for (const int half : {0, 1}) values.push_back(unpack_f16(pair, half));
    }
  }
  return values;
}

}  // namespace

void lower_attention(const Attention& op, const AttentionInputs& in, Args args, Plan& plan) {
  const int64_t rows = op.batch.positions.cols;
  launch_attention_inputs(in, rows, args, plan);
  const FlashAttentionProblem problem{in.page, in.group, op.y, Variant(op.variant)};
  const bool has_flash = plan.target().has_simd_matrix && in.page.head_dim <= kWidestFlashHead && in.page.latent == 0 &&
                         !problem.variant.is_sparse();
  const int64_t alone = has_flash ? op.batch.single_rows : rows;
  if (alone > 0) launch_row_attention(op, problem, alone, args, plan);
  if (alone < rows) launch_flash(problem, rows - alone, op.batch.page_table.rows - alone, args, plan);
}

Vals<float> ScaledRun::values() const {
  Vals<float> scaled;
  for (const F32& v : numbers) scaled.push_back(v * factor);
  return scaled;
}

ScaledRun load_cached(const KvPage& page, Bytes head, KvPage::Side side, U32 slot, U32 column, int count) {
  const RowTile rows = page.rows(head, side);
  const F32 factor = exp2(unpack_f16(page.exponents(head, slot).load(), side));
  if (!page.quantized()) return {load_halves(rows, slot, column, count), factor};
  // A byte c, read as a subnormal f16, is c / 2^24.
  const F32 scale = page.scale(head, int{side}, slot).load();
  Vals<float> numbers;
  for (const U32& word : rows.at(slot, column).as<uint32_t>().load(count / 4)) {
    for (int i = 0; i < 4; ++i)
      numbers.push_back(fma(unpack_f16(word >> i % 2 * 8 & 0x00FF00FF, i / 2), scale * 0x1p17F, -scale));
  }
  return {numbers, factor};
}

ScaledRun load_query(Bytes row, int head_dim, U32 column, int count) {
  const RowTile rows = PackedQuery::rows(row, head_dim);
  return {load_halves(rows, 0, column, count), PackedQuery::load_unit(rows, head_dim, 0)};
}

}  // namespace bitmill::gpu::apple
