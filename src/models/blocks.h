// The blocks that families are made of. Each reads the current layer's tensors and returns what emits its ops.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "models/builder.h"
#include "models/graph.h"
#include "models/rotary.h"

namespace bitmill {

struct Destination {
  Tensor y;
  bool accumulate = false;  // y may then be the branch's input
};

/// One function of the residual stream, such as attention. How its result joins the stream is up to the family.
struct Branch {
  std::function<void(Graph& graph, const Tensor& x, const Destination& out)> emit;
  Reach reach = Reach::own_row;
};

/// x += branch(x)
Block residual(const Branch& branch);

/// x = keep * (x + norm(y)), where y is a branch's result.
class PostNorm {
 public:
  PostNorm(Builder& model, const std::string& name, float keep = 1, std::optional<float> eps = {});

  /// With `more`, y is the sum of the two. Overwrites y.
  void join(Graph& graph, const Tensor& x, const Tensor& y, const Tensor& more = {}) const;
  [[nodiscard]] Block after(const Branch& branch) const;

 private:
  RmsWeight norm_;
  float keep_;
};

/// Llama's final norm, and the head.
void read_head(Builder& model);
/// The same norm, and the pooling of an embedding model.
void read_pooled_head(Builder& model);

struct Heads {
  int64_t queries = 0;
  int64_t kv = 0;
  int64_t dim = 0;
};

/// From the setting `key`. By default the query heads together are as wide as the model.
int64_t read_head_dim(Builder& model, const std::string& key = "attention.key_length",
                      std::optional<int64_t> fallback = {});
/// By default there are as many KV heads as query heads.
Heads read_heads(Builder& model, int64_t dim, std::optional<int64_t> kv_fallback = {});
inline Heads read_heads(Builder& model) { return read_heads(model, read_head_dim(model)); }

/// The layer's window, or 0: the setting's if `layer_types` says so or, without that list, if `slides`.
int64_t read_window(const Settings& settings, bool slides);

/// Where a family has global layers between local ones, which slide or are recurrent: the settings that say which.
struct LayerKinds {
  const char* local_type;  // in `layer_types`
  const char* period;      // every so many layers, one is global
  const char* list;        // true for each local layer

  [[nodiscard]] bool is_local(const Settings& settings, int64_t layer) const;
  void state(Builder& model, const std::vector<bool>& local) const;
};

/// Emits the choice of keys for sparse attention, given the input of the layer.
using BlockChooser = std::function<KeyBlocks(Graph& graph, const Tensor& x)>;

struct AttentionConfig {
  Heads heads;
  Rotary rotary;
  std::optional<float> scale;  // by default 1 / sqrt(heads.dim)
  int64_t window = 0;          // 0: none. If not causal, it reaches both ways
  bool causal = true;
  bool joint_spans = false;  // but the rows of an image all see each other
  bool qk_norm = false;
  bool v_norm = false;          // an RMSNorm with no weight on each head
  bool v_is_k = false;          // V has no projection: it is K before its norm and rotation
  bool gated = false;           // each head of Q's matrix is followed by a gate, whose sigmoid multiplies the result
  bool query_gain = false;      // Q is multiplied by the one column of `Graph::layer_inputs`
  bool has_kv = true;           // if not, the layer only reads what an earlier one left in `cache`
  std::optional<size_t> cache;  // an earlier layer's, instead of a new one
  VectorId relative_bias;       // see `AttentionVariant`
  /// Of the matrix "attn_gate", whose outputs multiply the result: one for each head, or for each element.
  std::optional<Activation> output_gate;
  bool input_norm = true;
  BlockChooser choose_blocks;  // optional
};

struct AttentionWeights {
  RmsWeight norm;
  Linear qkv;
  Linear output;
  RmsWeight q_norm;
  RmsWeight k_norm;
  VectorId sinks;  // optional
};

/// From Llama's tensors, with whatever biases the checkpoint has.
AttentionWeights read_attention(Builder& model, const AttentionConfig& config);

/// O(attention(QKV(norm(x)))), with grouped queries. Each norm is optional.
Branch attention(Builder& model, const AttentionConfig& config, const AttentionWeights& weights);
Branch attention(Builder& model, const AttentionConfig& config);

struct DeltaConfig {
  bool input_norm = true;
  Activation gate = Activation::silu;
};

/// O(DeltaNet(projections(norm(x)))), with a new entry in `Network::states`.
Branch delta_net(Builder& model, const DeltaConfig& config = {});

/// O(Mamba2(convolution(projections(norm(x))))), with two new entries in `Network::states`.
Branch mamba2(Builder& model);
/// O(C * convolution(B * u)), where B, C and u are projections of norm(x), with a new entry in `Network::states`.
Branch gated_convolution(Builder& model);

Activation read_activation(Builder& model);

struct MlpConfig {
  RmsWeight norm;
  int64_t width = 0;
  Activation activation = Activation::silu;
  bool gated = true;  // if not, there is no gate, and the activation applies to up
  GateClamp clamp;
};

MlpConfig read_mlp_config(Builder& model, const std::string& norm = "ffn_norm",
                          std::string_view width = "feed_forward_length");

/// down(activation(gate(n)) * up(n)), where n = norm(x).
Branch gated_mlp(Builder& model, const MlpConfig& config);
/// down(activation(up(n))), for a config that is not gated.
Branch plain_mlp(Builder& model, const MlpConfig& config);
/// `gated_mlp` with a gate and an up that the family has found itself.
Branch gated_mlp(Builder& model, const MlpConfig& config, const WeightPart& gate, const WeightPart& up);

/// Most of it as in `Route`.
struct RouterConfig {
  bool renormalize = true;
  RmsWeight norm;            // if absent, the experts'
  VectorId expert_scales;    // optional
  int64_t shared_width = 0;  // if not 0, of an expert that every row gets
  bool shared_gated = true;  // that expert is weighted by the sigmoid of a gate of its own
  bool sigmoid = false;
  VectorId choice_bias;
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  float scale = 1;
  float epsilon = 0;
  float soft_cap = 0;        // if not 0, a logit l becomes cap * tanh(l / cap)
  int64_t latent_width = 0;  // if not 0, the routed experts work on a projection of this width
};

/// DeepSeek V3's, which many have taken over: sigmoid scores, a bias that only chooses (if the layer has one), groups,
/// a factor on the weights, and no weight on the shared expert. The caller sets `shared_width`.
RouterConfig read_sigmoid_router(Builder& model);

/// An MLP as a weighted sum over the experts that a router picks for each row.
Branch expert_mlp(Builder& model, const MlpConfig& config, const RouterConfig& router = {});
/// Whether the config gives this layer of a model with experts a plain MLP instead.
bool is_dense_layer(Builder& model, int64_t layer);

}  // namespace bitmill
