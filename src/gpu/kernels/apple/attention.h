// Attention for Apple GPUs. The portable kernel stores keys, values and queries first; these only attend.
#pragma once

#include "gpu/kernels/attention/attention.h"
#include "ops/attention.h"

namespace bitmill::gpu::apple {

/// The op has queries. `args` are those of every attention kernel.
void lower_attention(const Attention& op, const AttentionInputs& in, Args args, Plan& plan);

/// Attends for each of the first `rows` rows by itself, however they fall into sequences.
void launch_row_attention(const Attention& op, const FlashAttentionProblem& problem, int64_t rows, Args args,
                          Plan& plan);

/// A wider head's queries would not fit in the registers.
constexpr int kWidestFlashHead = 256;
/// As `launch_flash_sm80`.
void launch_flash(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan);

/// Numbers that stand for themselves times a power of two.
struct ScaledRun {
  Vals<float> numbers;
  F32 factor;

  [[nodiscard]] Vals<float> values() const;
};

/// `count` columns, 8, 16 or in f16 32, of a key or value in one head of a page.
ScaledRun load_cached(const KvPage& page, Bytes head, KvPage::Side side, U32 slot, U32 column, int count);
/// The same of the `PackedQuery` at `row`.
ScaledRun load_query(Bytes row, int head_dim, U32 column, int count);

}  // namespace bitmill::gpu::apple
