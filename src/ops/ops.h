// What each op means. Tensors are in the device's memory; "float" is any of f32, f16 and bf16, and the arithmetic is
// f32 whatever the operands. Any row stride and any element-aligned address is allowed. An output may be the very same
// view as an input only where that is said.
//
// A row's bits do not depend on the other rows of its batch, nor on how its sequence was cut into steps. The ops that
// have a `batch_invariant` flag promise that only with it, since it costs speed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <variant>

#include "bitmill/activation.h"
#include "bitmill/tensor.h"
#include "ops/weights.h"

namespace bitmill {

/// `x * weight / sqrt(mean(x^2) + eps)` as a step inside another op. Absent when `weight` is.
struct RmsScale {
  Tensor weight;  // f32 [1, width]
  float eps = 0;

  explicit operator bool() const { return static_cast<bool>(weight); }
};

/// y = activation(norm(x) W^T + bias), or for gated weights activation(gate) * up.
///
/// With `expert_ids` [T, k], pair (t, j) uses expert `expert_ids[t][j]`. x has T rows, shared by a token's slots, or
/// T * k, one for each pair. y has T * k rows; or, with `expert_mix`, T rows, each the sum over j of
/// `expert_mix[t][j]` times the pair's result. A pair whose id is out of range gives zeros and faults the device.
struct Matmul {
  Tensor x;  // float [M, K]
  WeightView w;
  Tensor y;  // float [M, w.outputs()]
  RmsScale norm;
  Tensor bias;  // f32 [1, N]; not with gated weights or expert ids
  Activation activation = Activation::none;
  bool accumulate = false;  // add to y, which must be f32
  Tensor expert_ids;        // i32 [T, k]
  Tensor expert_mix;        // f32 [T, k]
  bool batch_invariant = false;
};

/// y[i] = scale * row `ids[i]` of the table, decoded; without `ids`, every row in order. The table has one part.
/// With `earlier`, an id of -1 - j stands for `earlier[j]`, so that a step can be queued before the host has seen the
/// tokens of the last one. An id out of range gives zeros and faults the device.
struct Embed {
  WeightView table;
  Tensor ids;  // i32 [1, M]
  Tensor y;    // float [M, K]
  float scale = 1;
  Tensor earlier;  // i32 [1, any]
};

/// y[i] = x[ids[i]]. An id out of range gives zeros and faults the device.
struct GatherRows {
  Tensor x;    // float [any, D]
  Tensor ids;  // i32 [1, M]
  Tensor y;    // float [M, D]
};

/// y = scale * activation(input_scale * a) * b + c, where b and c are optional. An input with one row is broadcast.
/// y may be any of the inputs.
struct Elementwise {
  Tensor a;  // all float [M, D]
  Tensor b;
  Tensor c;
  Tensor y;
  Activation activation = Activation::none;
  float scale = 1;
  float input_scale = 1;
};

/// s = x + addend * addend_scale; sum = s; y = normalised(s) * weight + bias. All but x and y are optional.
/// `sum` and `y` may each be x or the addend.
struct Norm {
  Tensor x;       // float [M, D]
  Tensor y;       // float [M, D]
  Tensor weight;  // float [1, D]
  Tensor bias;    // float [1, D]
  float eps = 0;
  bool centered = false;  // LayerNorm if set, else RMSNorm
  Tensor addend;          // float [M, D]
  Tensor addend_scale;    // float [1, D]
  Tensor sum;             // float [M, D]
};

/// Over each row. y may be x.
struct Softmax {
  Tensor x;  // float [M, D]
  Tensor y;
};

/// Chooses the k experts with the highest logits, best first; ties go to the lowest index. Their weights are the
/// softmax over all experts, or each logit's sigmoid; `renormalize` makes the chosen ones sum to 1.
///
/// With a `shared_id`, the last column of each tensor belongs to an expert that every token gets and that takes no part
/// in the above: it has that id, and its weight is its logit's sigmoid.
struct Route {
  Tensor logits;  // f32 [T, experts], at most 1,024 experts
  Tensor ids;     // i32 [T, k], k at most 32
  Tensor mix;     // f32 [T, k]
  bool sigmoid = false;
  bool renormalize = true;
  Tensor scales;           // f32 [1, candidates()]: multiplies each chosen expert's weight, last of all; optional
  int32_t shared_id = -1;  // negative: none

  [[nodiscard]] bool has_shared() const { return shared_id >= 0; }
  [[nodiscard]] int64_t candidates() const { return logits.cols - (has_shared() ? 1 : 0); }
  [[nodiscard]] int64_t chosen() const { return ids.cols - (has_shared() ? 1 : 0); }
};

/// Turns pair i of a head by the angle `float(position) * frequencies[i]`, that product rounded to f32, and multiplies
/// it by `magnitude`. With P pairs, a pair is (i, i + P), or (2i, 2i + 1) if `adjacent`. Elements from 2P on are kept.
struct Rotation {
  Tensor frequencies;  // f32 [1, P]
  bool adjacent = false;
  float magnitude = 1;

  explicit operator bool() const { return static_cast<bool>(frequencies); }
};

/// y may be x.
struct Rope {
  Tensor x;  // float [M, heads * head_dim]
  Tensor y;
  Tensor positions;  // i32 [1, M]
  int64_t head_dim = 0;
  Rotation rotation;
};

constexpr int64_t kPageTokens = 32;

/// Either way, each token's key and value in each head has a scale of its own, so the cache has the range of f32.
enum class KvType { f16, int8 };

struct KvLayout {
  int64_t heads = 0;
  int64_t head_dim = 0;  // a multiple of 16, at most 512
  KvType type = KvType::f16;
};

/// One layer's pages of `Device::kv_page_bytes` each. The order within a page is the back end's own. Slots that were
/// never written may hold anything, NaN too.
struct KvCache {
  void* data = nullptr;
  int64_t pages = 0;
  KvLayout layout;
};

/// A ragged batch of S sequences. Sequence s has rows [starts[s], starts[s + 1]), at least one, at consecutive
/// positions; the token at position p lies in page `page_table[s][p / kPageTokens]`, where earlier ones already are.
/// Entries for pages wholly before every row's window are never read. No op of the same program writes these tensors.
struct Batch {
  Tensor positions;         // i32 [1, M]
  Tensor starts;            // i32 [1, S + 1]
  Tensor page_table;        // i32 [S, any]
  int64_t single_rows = 0;  // this many leading sequences are known to have exactly one row
  Tensor state_slots;       // i32 [S, 2], for `DeltaNet` alone: where each sequence's state is, and where it goes
  Tensor rotary_positions;  // i32 [1, M], any values: what a `Rotation` turns each row by; if absent, `positions`
};

/// How an attention differs from the plain causal one.
struct AttentionVariant {
  bool causal = true;  // if not, a row sees every position up to its sequence's last
  int64_t window = 0;  // if not 0, a row sees only keys with query - key < window
  float soft_cap = 0;  // if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
  Tensor sinks;        // f32 [1, heads]: one more score in each head's softmax, taken as it is, whose value is zero

  /// The row at `position` of a sequence of `length` sees the keys [first_key, end_key).
  [[nodiscard]] int64_t first_key(int64_t position) const {
    return window > 0 ? std::max<int64_t>(0, position - window + 1) : 0;
  }
  [[nodiscard]] int64_t end_key(int64_t position, int64_t length) const { return causal ? position + 1 : length; }
};

/// Normalises and rotates each head of q and k, stores k and v in the cache, then attends over it. Query head h uses KV
/// head h / (heads / kv heads). Without q and y it only stores; without k and v it only attends. Inputs are unchanged.
struct Attention {
  Tensor q;  // float [M, heads * head_dim]
  Tensor k;  // float [M, kv heads * head_dim]
  Tensor v;
  Tensor y;  // float [M, heads * head_dim]
  KvCache cache;
  Batch batch;
  float scale = 1;
  RmsScale q_norm;
  RmsScale k_norm;
  Rotation rotation;
  AttentionVariant variant;
  bool batch_invariant = false;
};

constexpr int64_t kMaxDeltaDim = 128;

struct DeltaShape {
  int64_t key_heads = 0;
  int64_t heads = 0;    // of values; a multiple of `key_heads`
  int64_t key_dim = 0;  // both a multiple of 16, at most `kMaxDeltaDim`
  int64_t value_dim = 0;
  int64_t taps = 0;  // of the convolution, 2 to 8

  /// Queries, keys and values, side by side in that order.
  [[nodiscard]] int64_t channels() const { return 2 * key_heads * key_dim + heads * value_dim; }
  /// Of one sequence: for each head a matrix, and its own copy of the last inputs of the convolution.
  [[nodiscard]] int64_t state_floats() const {
    return heads * (key_dim * value_dim + (taps - 1) * (2 * key_dim + value_dim));
  }
  bool operator==(const DeltaShape&) const = default;
};

/// Gated DeltaNet. Each channel of `qkv` goes through a causal convolution along its sequence, and SiLU. Each head of q
/// and k is divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key_dim). Then for each head and token in turn:
///   S *= exp(decay_rate * softplus(decay + decay_bias));  S += k (sigmoid(strength) * (v - S^T k))^T;  o = S^T q
/// and y = norm(o) * silu(gate).
///
/// Sequence s starts from row `state_slots[s][0]` of `states`, or from nothing at position 0, and leaves its state in
/// row `state_slots[s][1]`. The two may be the same, but no other sequence of the batch reads or writes the second.
/// The order within a row is the back end's own. No other op of the same program touches `states`. A slot out of range
/// faults the device. `filter`, the norm's weight and each row of `states` start on 16 bytes, and `filter` has no gaps.
struct DeltaNet {
  Tensor qkv;       // f32 [M, shape.channels()]
  Tensor gate;      // f32 [M, heads * value_dim]
  Tensor strength;  // f32 [M, heads]
  Tensor decay;     // f32 [M, heads]
  Tensor y;         // f32 [M, heads * value_dim]
  DeltaShape shape;
  Tensor filter;            // f32 [channels, taps], the last tap for the token itself
  Tensor decay_rate;        // f32 [1, heads], not positive
  Tensor decay_bias;        // f32 [1, heads]
  RmsScale norm;            // of a head; required
  bool keys_tiled = false;  // head h uses key head h % key_heads, instead of h / (heads / key_heads)
  Tensor states;            // f32 [any, shape.state_floats()]
  Batch batch;              // its page table is not used
  bool batch_invariant = false;
};

/// One row of `Sample::settings`. The filters apply in this order, on logits / temperature, and keep all of a tie.
struct SampleSettings {
  float temperature = 0;  // 0 is greedy
  int32_t top_k = 0;      // 0 keeps all
  float top_p = 1;        // keeps the fewest likeliest tokens whose share of what top_k kept reaches this
  float min_p = 0;        // keeps tokens at least this likely relative to the likeliest
  uint32_t seed_low = 0;  // a fresh seed for each draw
  uint32_t seed_high = 0;
};
constexpr int64_t kSampleSettingsWords = sizeof(SampleSettings) / 4;

/// A draw picks the kept token with the largest `logit / temperature - log(-log(u))`, where
/// u = ((sample_hash(...) >> 9) + 0.5) / 2^23. That is exact sampling, needs no sort, and agrees across back ends.
template <class U32>
constexpr U32 sample_hash(U32 seed_low, U32 seed_high, U32 token) {
  const auto mix = [](U32 v) {
    v = (v ^ v >> 16U) * 0x85EBCA6BU;
    v = (v ^ v >> 13U) * 0xC2B2AE35U;
    return v ^ v >> 16U;
  };
  return mix(mix(token * 0x9E3779B9U + seed_low) ^ seed_high);
}

/// The words of a mask with a bit for each token. Token t has bit t % 32 of word t / 32.
constexpr int64_t mask_words(int64_t tokens) { return (tokens + 31) / 32; }

/// Without settings, the argmax of each row. Ties go to the lowest index. NaN counts as minus infinity, and so does a
/// token whose bit of `mask` is clear. The token is always in range, so that a later step may read it unchecked.
struct Sample {
  Tensor logits;      // float [M, V]
  Tensor tokens;      // i32 [1, M]
  Tensor settings;    // i32 [M, kSampleSettingsWords], holding SampleSettings
  Tensor mask;        // i32 [M, mask_words(V)]; optional
  Tensor not_finite;  // i32 [1, M]: gets 1 if any logit of the row, masked or not, is NaN or infinite, else 0; optional
};

/// One row of `ChangeLogits::changes`: with l the token's logit plus `bias`, the logit becomes
/// (l > 0 ? l / penalty : l * penalty) + addend.
struct LogitChange {
  int32_t token = 0;
  float penalty = 1;
  float addend = 0;
  float bias = 0;
};
constexpr int64_t kLogitChangeWords = sizeof(LogitChange) / 4;

/// In place. Row i gets the changes [starts[i], starts[i + 1]), whose tokens differ. One out of range faults the
/// device.
struct ChangeLogits {
  Tensor logits;   // f32 [M, V]
  Tensor starts;   // i32 [1, M + 1]
  Tensor changes;  // i32 [any, kLogitChangeWords], holding LogitChange
};

/// The logarithm of the softmax at each row's token, and then at its K likeliest tokens, best first. Ties go to the
/// lowest index, and NaN counts as minus infinity. A token out of range faults the device.
struct Logprobs {
  Tensor logits;    // f32 [M, V]
  Tensor tokens;    // i32 [1, M]
  Tensor logprobs;  // f32 [M, 1 + K]
  Tensor top;       // i32 [M, K], K at most V; absent for 0
};

using Op = std::variant<Matmul, Embed, GatherRows, Elementwise, Norm, Softmax, Route, Rope, Attention, DeltaNet, Sample,
                        ChangeLogits, Logprobs>;

}  // namespace bitmill
