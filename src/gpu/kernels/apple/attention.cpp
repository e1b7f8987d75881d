#include "gpu/kernels/apple/attention.h"

namespace bitmill::gpu::apple {
namespace {

Vals<float> load_halves(Bytes at, int count) {
  Vals<float> values;
  for (const U32& pair : at.as<uint32_t>().load(count / 2)) {
    for (const int half : {0, 1}) values.push_back(unpack_f16(pair, half));
  }
  return values;
}

}  // namespace

void lower_attention(const Attention& op, const AttentionInputs& in, Args args, Plan& plan) {
  const int64_t rows = op.batch.positions.cols;
  args.pointer("queries", plan.scratch(rows * op.q.cols * size_of(DType::f16)));
  launch_attention_inputs(in, rows, args, plan);
  const FlashAttentionProblem problem{in.page, in.group, op.y, Variant(op.variant)};
  const bool has_flash = plan.target().has_simd_matrix && in.page.head_dim <= kWidestFlashHead;
  const int64_t alone = has_flash ? op.batch.single_rows : rows;
  if (alone > 0) launch_row_attention(op, problem, alone, args, plan);
  if (alone < rows) launch_flash(problem, rows - alone, op.batch.page_table.rows - alone, args, plan);
}

Vals<float> load_cached(const KvPage& page, Bytes head, KvPage::Side side, U32 slot, U32 column, int count) {
  const Bytes at = page.row(head, side, slot) + column * page.element_bytes();
  if (!page.quantized()) return load_halves(at, count);
  // A byte c, read as a subnormal f16, is c / 2^24.
  const F32 scale = page.scale(head, side, slot).load();
  Vals<float> values;
  for (const U32& word : at.as<uint32_t>().load(count / 4)) {
    for (int i = 0; i < 4; ++i)
      values.push_back(fma(unpack_f16(word >> i % 2 * 8 & 0x00FF00FF, i / 2), scale * 0x1p17F, -scale));
  }
  return values;
}

Vals<float> load_query(KernelBuilder& k, const FlashAttentionProblem& problem, U32 kv_head, U32 index, U32 column,
                       int count) {
  const int row_bytes = 2 * problem.page.head_dim;
  const Bytes head =
      k.global<uint8_t>("queries") + mul_wide(kv_head * k.scalar<uint32_t>("rows"), problem.group * row_bytes);
  return load_halves(head + mul_wide(index, row_bytes) + column * 2, count);
}

}  // namespace bitmill::gpu::apple
