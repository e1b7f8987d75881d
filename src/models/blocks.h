// The blocks that families are made of. Each reads the current layer's tensors and returns what emits its ops.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "models/builder.h"
#include "models/rotary.h"

namespace bitmill {

struct Output {
  Tensor y;
  bool accumulate = false;  // y may then be the branch's input
};

/// One function of the residual stream, such as attention. How its result joins the stream is up to the family.
struct Branch {
  std::function<void(Graph& graph, const Tensor& x, const Output& output)> emit;
  Reach reach = Reach::own_row;
};

/// x += branch(x)
Block residual(const Branch& branch);

/// x = keep * (x + norm(y)), where y is a branch's result.
class PostNorm {
 public:
  PostNorm(Builder& model, const Name& name, float keep = 1);

  /// With `more`, y is the sum of the two. Overwrites y.
  void join(Graph& graph, const Tensor& x, const Tensor& y, const Tensor& more = {}) const;
  [[nodiscard]] Block after(const Branch& branch) const;

 private:
  RmsWeight norm_;
  float keep_;
};

/// The activation that a config.json key names.
Activation read_activation(const Settings& settings, const std::string& key, Activation fallback);

struct Heads {
  int64_t queries = 0;
  int64_t kv = 0;
  int64_t dim = 0;
};

/// Where the settings have none, `fallback` gives a count, or 0 for the usual: as many KV heads as query heads, which
/// together are as wide as the model.
Heads read_heads(Builder& model, const Heads& fallback = {}, const Name& dim_key = {"attention.key_length", "head_dim"},
                 const Name& kv_key = {"attention.head_count_kv", "num_key_value_heads"});

struct AttentionConfig {
  Heads heads;
  Rotary rotary;
  std::optional<float> scale;  // by default 1 / sqrt(heads.dim)
  int64_t window = 0;          // 0: none
  bool causal = true;
  bool qk_norm = false;
  bool v_norm = false;          // an RMSNorm with no weight on each head
  bool v_is_k = false;          // V has no projection: it is K before its norm and rotation
  bool gated = false;           // each head of Q's matrix is followed by a gate, whose sigmoid multiplies the result
  bool has_kv = true;           // if not, the layer only reads what an earlier one left in `cache`
  std::optional<size_t> cache;  // an earlier layer's, instead of a new one
};

/// The layer's window: the config's `sliding_window` if its `layer_types` says so or, without that list, if `slides`.
int64_t read_window(const Settings& settings, bool slides, std::optional<int64_t> fallback = {});

struct AttentionWeights {
  RmsWeight norm;
  Linear qkv;
  Linear output;
  RmsWeight q_norm;
  RmsWeight k_norm;
};

/// O(attention(QKV(norm(x)))), with grouped queries. Each norm is optional.
Branch attention(Builder& model, const AttentionConfig& config, const AttentionWeights& weights);
/// The same from tensors with Llama's names, and whatever biases the checkpoint has.
Branch attention(Builder& model, const AttentionConfig& config);

/// O(DeltaNet(projections(norm(x)))), with a new entry in `Network::states`.
Branch delta_net(Builder& model, bool keys_tiled);
/// Whether DeltaNet's filters are [channels, taps, 1]: the one sign that MLX has converted a folder's tensors.
bool has_mlx_convolutions(const Checkpoint& checkpoint);

struct MlpConfig {
  RmsWeight norm;
  int64_t width = 0;
  Activation activation = Activation::silu;
};

/// Llama's, from the key that holds the width.
MlpConfig read_mlp_config(Builder& model, const Name& width_key = {"feed_forward_length", "intermediate_size"});

/// down(activation(gate(n)) * up(n)), where n = norm(x).
Branch gated_mlp(Builder& model, const MlpConfig& config);

struct RouterConfig {
  int64_t experts = 0;
  bool renormalize = true;
  std::string module = "mlp.";  // what safetensors put before the names of the router and the experts
  std::string name = "gate";
  std::string used_key = "num_experts_per_tok";
  RmsWeight norm;            // if absent, the experts'
  VectorId expert_scales;    // optional
  int64_t shared_width = 0;  // if not 0, of an expert that every row gets, times the sigmoid of a gate of its own
};

/// The same, as a weighted sum over the experts that a softmax router picks for each row.
Branch expert_mlp(Builder& model, const MlpConfig& config, const RouterConfig& router);

/// Llama's final norm, and the head.
void read_head(Builder& model);

}  // namespace bitmill
