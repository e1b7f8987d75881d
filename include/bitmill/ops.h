// The ops. Tensors lie in the context's device, at any element-aligned address and with any row stride. Unless a type
// is named, a tensor is f32, f16 or bf16, and sums are f32. An output may be the very same view as an input only where
// that is said. A wrong operand throws `Error` before anything is launched.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "bitmill/activation.h"
#include "bitmill/context.h"
#include "bitmill/tensor.h"
#include "bitmill/weight.h"

namespace bitmill {

struct MatmulOptions {
  Tensor norm_weight;  // f32 [1, K]: x goes through RMSNorm first
  float norm_eps = 1e-5F;
  Tensor bias;  // f32 [1, N], or with `expert_ids` a row for each expert; not with `Join::gate_up`
  Activation activation = Activation::none;
  bool accumulate = false;  // add to y, which must be f32
  /// i32 [T, k]: the experts of each token. x then has T rows, shared by a token's experts, or T * k; y has T * k.
  Tensor expert_ids;
  /// f32 [T, k]: y has T rows instead, each the weighted sum over the token's experts.
  Tensor expert_mix;
};

/// y [M, N] = activation(x [M, K] W^T + bias). An expert id out of range gives zeros, and `synchronize` throws.
BITMILL_API void matmul(const Context& context, const Tensor& x, const Weight& w, const Tensor& y,
                        const MatmulOptions& options = {});

struct RouteOptions {
  bool sigmoid = false;     // of each logit, instead of the softmax over all experts
  bool renormalize = true;  // the chosen weights sum to 1
};

/// From f32 logits [T, experts], the best k experts of each token, best first: i32 ids and f32 mix, both [T, k].
/// At most 1,024 experts, and k at most 32.
BITMILL_API void route(const Context& context, const Tensor& logits, const Tensor& ids, const Tensor& mix,
                       const RouteOptions& options = {});

/// y[i] = scale * row ids[i] of the table, for i32 ids [1, M]. An id out of range gives zeros, and `synchronize`
/// throws.
BITMILL_API void embed(const Context& context, const Weight& table, const Tensor& ids, const Tensor& y,
                       float scale = 1);

/// y [N, K] = the weights.
BITMILL_API void dequantize(const Context& context, const Weight& w, const Tensor& y);

struct ElementwiseOptions {
  Activation activation = Activation::none;
  float scale = 1;
  Tensor times;
  Tensor plus;
};

/// y = scale * activation(x) * times + plus. An input of one row is broadcast. y may be any of the inputs.
BITMILL_API void elementwise(const Context& context, const Tensor& x, const Tensor& y,
                             const ElementwiseOptions& options = {});

/// The tensors are optional.
struct NormOptions {
  Tensor weight;  // [1, D]
  Tensor bias;    // [1, D]
  float eps = 1e-5F;
  Tensor addend;        // [M, D]: what is normalised is x + addend * addend_scale
  Tensor addend_scale;  // [1, D]
  Tensor sum;           // [M, D]: receives that sum
};

/// Over each row. y and `sum` may each be x or the addend.
BITMILL_API void rms_norm(const Context& context, const Tensor& x, const Tensor& y, const NormOptions& options = {});
BITMILL_API void layer_norm(const Context& context, const Tensor& x, const Tensor& y, const NormOptions& options = {});

/// Over each row. y may be x.
BITMILL_API void softmax(const Context& context, const Tensor& x, const Tensor& y);

/// i32 indices [1, M] of each row's largest value. Ties go to the lowest index, and NaN counts as minus infinity.
BITMILL_API void argmax(const Context& context, const Tensor& x, const Tensor& indices);

struct RopeOptions {
  bool adjacent = false;  // pair i is (2i, 2i + 1), instead of (i, i + P)
  float magnitude = 1;    // multiplies each turned pair
};

/// Turns pair i of each head of x [M, heads * head_dim] by `positions[row] * frequencies[i]`, for i32 positions [1, M]
/// and f32 frequencies [1, P]. A head's elements from 2P on are kept. y may be x.
BITMILL_API void rope(const Context& context, const Tensor& x, const Tensor& y, const Tensor& positions,
                      const Tensor& frequencies, int64_t head_dim, const RopeOptions& options = {});

struct AttentionOptions {
  std::optional<float> scale;  // of the scores; empty is 1 / sqrt(head_dim)
  bool causal = true;
  int64_t window = 0;  // if not 0, a query sees only keys with query - key < window
  float soft_cap = 0;  // if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
};

/// One sequence: q and y [M, heads * head_dim], k and v [L, kv_heads * head_dim]. The queries are its last M positions;
/// M may exceed L only without `causal` and `window`. Consecutive query heads share a KV head. `head_dim` is a multiple
/// of 16, at most 512.
BITMILL_API void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                           int64_t head_dim, const AttentionOptions& options = {});

struct PagedCacheOptions {
  bool int8 = false;  // instead of f16
};

/// The keys and values of one layer, in pages that the caller assigns to sequences. Copies share them.
class BITMILL_API PagedCache {
 public:
  static constexpr int64_t kTokensPerPage = 32;

  PagedCache(const Context& context, int64_t pages, int64_t kv_heads, int64_t head_dim,
             const PagedCacheOptions& options = {});

 private:
  friend struct detail::Access;
  struct State;
  std::shared_ptr<const State> state_;
};

/// S sequences in M rows, all i32. These are read on the device, so a captured graph follows their changes; nothing
/// checks their values.
struct PagedBatch {
  Tensor positions;   // [1, M], consecutive within a sequence
  Tensor starts;      // [1, S + 1]: sequence s has rows starts[s] to starts[s + 1] - 1, at least one
  Tensor page_table;  // [S, any]: position p of sequence s lies in page page_table[s][p / kTokensPerPage]
};

/// Stores the M rows of k and v in the cache, then attends over each sequence's cached tokens. Without q and y it only
/// stores; without k and v it only attends.
BITMILL_API void paged_attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Tensor& y, const PagedCache& cache, const PagedBatch& batch,
                                 const AttentionOptions& options = {});

}  // namespace bitmill
