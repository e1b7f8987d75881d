// Gemma 4: Gemma 3 with wider global heads, layers that share a cache, an input for each layer, and optional experts.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "models/families/gemma.h"

namespace bitmill {
namespace {

/// The "unified" models differ only in their defaults.
bool is_unified(const Settings& settings) { return settings.architecture().starts_with("gemma4_unified"); }

Heads read_layer_heads(Builder& model, bool slides) {
  const Settings& settings = model.settings();
  if (slides) return read_heads(model, gemma::kDefaultHeads, {"attention.key_length_swa", "head_dim"});
  // Recent versions of transformers rewrite the two keys below as overrides for each global layer.
  if (settings.is_gguf() || settings.has({"", "per_layer_config"})) return read_heads(model, gemma::kDefaultHeads);
  Heads fallback = read_heads(model, gemma::kDefaultHeads);
  fallback.dim = 512;
  const bool fewer = settings.boolean({"", "attention_k_eq_v"}).value_or(false);
  return read_heads(model, fallback, {"", "global_head_dim"},
                    {"", fewer ? "num_global_key_value_heads" : "num_key_value_heads"});
}

AttentionConfig read_attention(Builder& model, int64_t layer) {
  const Settings& settings = model.settings();
  const int64_t fallback = is_unified(settings) ? 1024 : 512;
  const int64_t window = layer + 1 == model.layers() ? 0 : gemma::read_layer_window(settings, layer, fallback);
  AttentionConfig config{
      .heads = read_layer_heads(model, window > 0), .scale = 1, .window = window, .qk_norm = true, .v_norm = true};
  config.rotary = gemma::read_layer_rotary(model, config);
  config.v_is_k = window == 0 && (settings.is_gguf() ? !model.has({"attn_v.weight"}) && !model.has({"attn_qkv.weight"})
                                                     : settings.boolean({"", "attention_k_eq_v"}).value_or(false));
  return config;
}

/// The last layers have no keys and values of their own: each reads the last earlier cache of its kind.
class SharedCaches {
 public:
  explicit SharedCaches(Builder& model)
      : first_reader_(model.layers() - model.settings().count_or_zero(key())), model_(&model) {}

  void assign(int64_t layer, AttentionConfig& config) {
    const std::vector<CacheShape>& caches = model_->network().caches;
    std::optional<size_t>& last = last_[config.window > 0 ? 1 : 0];
    if (layer < first_reader_) {
      last = caches.size();
      return;
    }
    if (!last || caches[*last] != CacheShape{config.heads.kv, config.heads.dim, config.window}) {
      model_->settings().refuse(key(), fmt::format("leaves layer {} with no earlier cache of its kind", layer));
    }
    config.cache = last;
    config.has_kv = false;
  }

 private:
  static Name key() { return {"attention.shared_kv_layers", "num_kv_shared_layers"}; }

  int64_t first_reader_;
  Builder* model_;
  std::array<std::optional<size_t>, 2> last_;  // global, sliding
};

/// (norm(project(x) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2), with `width` columns for each layer.
void read_layer_inputs(Builder& model, int64_t width) {
  constexpr float kHalfRoot = std::numbers::sqrt2_v<float> / 2;
  const int64_t all = width * model.layers();
  // Conversion to GGUF cuts the embedding down to the tokenizer's size, but not this table.
  const Name name{"per_layer_token_embd", "embed_tokens_per_layer"};
  const int64_t stored_rows = model.checkpoint().tensor(model.full_name(name + ".weight")).matrix.rows;
  const Linear table = model.linear({{name, std::max(stored_rows, model.network().vocab)}}, all);
  const Linear project = model.linear({{{"per_layer_model_proj", "per_layer_model_projection"}, all}}, model.hidden());
  RmsWeight norm = model.norm({"per_layer_proj_norm", "per_layer_projection_norm"}, width, kHalfRoot);
  norm.eps *= static_cast<float>(model.hidden());  // the same as dividing the norm's input by sqrt(hidden)
  const float scale = std::sqrt(static_cast<float>(width)) * kHalfRoot;

  model.network().layer_inputs = [=](Graph& g, const Tensor& x) {
    const Tensor inputs = g.activation(x.rows, all);
    g.scoped([&] {
      const Tensor rows = g.activation(x.rows, all);
      const Tensor slices = in_rows_of(inputs, width);
      g.add(Matmul{.x = x, .w = g[project.weight], .y = inputs});
      g.add(Norm{.x = slices, .y = slices, .weight = g[norm.weight], .eps = norm.eps});
      g.add(
          Embed{.table = g[table.weight], .ids = g.step().ids, .y = rows, .scale = scale, .earlier = g.step().earlier});
      g.add(Elementwise{.a = inputs, .c = rows, .y = inputs});
    });
    return inputs;
  };
}

/// project(activation(gate(x)) * the layer's input)
Branch layer_input(Builder& model, int64_t layer, int64_t width) {
  const Linear gate = model.linear({{{"inp_gate", "per_layer_input_gate"}, width}}, model.hidden());
  const Linear project = model.linear({{{"proj", "per_layer_projection"}, model.hidden()}}, width);
  const Activation activation = gemma::read_activation(model.settings());
  return {[=](Graph& g, const Tensor& x, const Output& out) {
    const Tensor inner = g.activation(x.rows, width);
    const Tensor input = g.layer_inputs().col_range(layer * width, width);
    g.add(Matmul{.x = x, .w = g[gate.weight], .y = inner, .bias = g[gate.bias]});
    g.add(Elementwise{.a = inner, .b = input, .y = inner, .activation = activation});
    g.add(
        Matmul{.x = inner, .w = g[project.weight], .y = out.y, .bias = g[project.bias], .accumulate = out.accumulate});
  }};
}

Branch read_experts(Builder& model) {
  const Settings& settings = model.settings();
  const MlpConfig mlp{.norm = model.norm({"pre_ffw_norm_2", "pre_feedforward_layernorm_2"}, model.hidden()),
                      .width = settings.count({"expert_feed_forward_length", "moe_intermediate_size"}),
                      .activation = gemma::read_activation(settings)};
  const int64_t experts = settings.count({"expert_count", "num_experts"});
  const float gain = 1 / std::sqrt(static_cast<float>(model.hidden()));
  return expert_mlp(model, mlp,
                    {.experts = experts,
                     .module = "",
                     .name = "router.proj",
                     .used_key = "top_k_experts",
                     .norm = {model.vector({"ffn_gate_inp.scale", "router.scale"}, model.hidden(), gain), mlp.norm.eps},
                     .expert_scales = model.vector({"ffn_down_exps.scale", "router.per_expert_scale"}, experts)});
}

/// The dense MLP and the experts run side by side, each with a norm of its own after it.
Block dense_and_experts(Builder& model, const Branch& dense, const PostNorm& post) {
  const Branch experts = read_experts(model);
  const RmsWeight dense_norm = model.norm({"post_ffw_norm_1", "post_feedforward_layernorm_1"}, model.hidden());
  const RmsWeight expert_norm = model.norm({"post_ffw_norm_2", "post_feedforward_layernorm_2"}, model.hidden());
  return {[=](Graph& g, const Tensor& x) {
    const auto run = [&](const Branch& branch, const RmsWeight& norm) {
      const Tensor y = g.activation(x.rows, x.cols);
      g.scoped([&] { branch.emit(g, x, {y}); });
      g.add(Norm{.x = y, .y = y, .weight = g[norm.weight], .eps = norm.eps});
      return y;
    };
    const Tensor first = run(dense, dense_norm);
    post.join(g, x, first, run(experts, expert_norm));
  }};
}

Block feed_forward(Builder& model, bool shares_cache, float keep) {
  const Settings& settings = model.settings();
  MlpConfig config = gemma::read_mlp_config(model);
  if (shares_cache && settings.boolean({"", "use_double_wide_mlp"}).value_or(false)) config.width *= 2;
  const Branch dense = gated_mlp(model, config);
  const PostNorm post = gemma::read_mlp_post_norm(model, keep);
  const bool has_experts = settings.boolean({"", "enable_moe_block"}).value_or(model.has({"ffn_gate_inp.weight"}));
  return has_experts ? dense_and_experts(model, dense, post) : post.after(dense);
}

void refuse_variants(const Settings& settings) {
  if (const Name key{"", "use_bidirectional_attention"}; settings.string(key) == "all") {
    settings.refuse(key, "is 'all'; Gemma is supported only as a decoder", ErrorKind::unsupported);
  }
  if (const Name key{"", "rope_parameters.full_attention"}; !settings.is_gguf() && !settings.has(key)) {
    settings.refuse(key, "is missing");
  }
}

}  // namespace

void describe_gemma4(Builder& model) {
  const Settings& settings = model.settings();
  refuse_variants(settings);
  const Name input_key{"embedding_length_per_layer_input", "hidden_size_per_layer_input"};
  const int64_t input_width = settings.count_or_zero(input_key, settings.is_gguf() || is_unified(settings) ? 0 : 256);
  if (input_width > 0) read_layer_inputs(model, input_width);
  SharedCaches caches(model);
  model.for_each_layer([&](int64_t layer) {
    AttentionConfig config = read_attention(model, layer);
    caches.assign(layer, config);
    model.add(gemma::attention_block(model, config));
    // It multiplies the whole stream at the end of the layer, so the layer's last block takes it.
    const Name scalar{"layer_output_scale.weight", "layer_scalar"};
    const float keep = model.has(scalar) ? model.tensor(scalar, {1}).to_floats()[0] : 1;
    model.add(feed_forward(model, !config.has_kv, input_width > 0 ? 1 : keep));
    if (input_width == 0) return;
    const Branch input = layer_input(model, layer, input_width);
    model.add(PostNorm(model, {"post_norm", "post_per_layer_input_norm"}, keep).after(input));
  });
  gemma::read_ends(model);
}

}  // namespace bitmill
