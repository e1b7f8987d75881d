// The kernels that an Attention op becomes. All of them take the arguments that its `lower` names.
#pragma once

#include <compare>

#include "gpu/kernels/attention/variant.h"
#include "gpu/kernels/common/kv_page.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/plan.h"
#include "ops/attention.h"

namespace bitmill::gpu {

/// What is done to q, k and v on their way in. An absent tensor is not read.
struct AttentionInputs {
  KvPage page;
  int group = 0;  // query heads for each KV head
  TensorKind q, k, v;
  TensorKind q_norm, k_norm;
  TensorKind q_rotary;
  int rotated_pairs = 0;
  bool adjacent_pairs = false;
  bool has_axes = false;  // of the rotary positions

  auto operator<=>(const AttentionInputs&) const = default;
};

struct DecodeAttentionProblem {
  AttentionInputs in;
  TensorKind y;
  Variant variant;
  bool may_prefetch = false;  // no earlier launch of the plan writes the cache, so it may be read before the wait
  PackFormat next;            // fragments of y for the next matmul, or none
  bool row_by_row = false;    // the kernel's "sequences" are the rows of the batch's, and are in the cache already
  // The launch chooses these three.
  bool one_sequence = false;
  int blocks_an_sm = 1;
  int kv_heads_a_block = 1;

  auto operator<=>(const DecodeAttentionProblem&) const = default;
};

struct FlashAttentionProblem {
  KvPage page;
  int group = 0;
  TensorKind y;
  Variant variant;

  auto operator<=>(const FlashAttentionProblem&) const = default;
};

/// Stores every row's key and value in the cache, and its scaled queries in the argument "queries", each a
/// `PackedQuery`, as [KV head][row][group].
void launch_attention_inputs(const AttentionInputs& problem, int64_t rows, Args& args, Plan& plan);

/// The part of that which is a latent cache's own.
void launch_latent_inputs(const AttentionInputs& problem, int64_t rows, const Args& args, Plan& plan);

/// The whole op for the leading `sequences`, those of one row.
void launch_decode_attention(DecodeAttentionProblem problem, int64_t sequences, Args args, Plan& plan);

// These two attend with "queries" for the other `sequences`, which have `rows` rows in all.
void launch_flash_sm80(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan);
void launch_flash_sm90(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan);

/// Attends with "queries" for every row of the op: over a latent cache, or sparsely.
void launch_sliced_attention(const Attention& op, const FlashAttentionProblem& problem, Args args, Plan& plan);

constexpr bool flash_sm90_supports(int head_dim) { return head_dim == 64 || head_dim == 128; }

}  // namespace bitmill::gpu
