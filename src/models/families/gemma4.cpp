// Gemma 4: Gemma 3 with wider global heads, layers that share a cache, an input for each layer, and optional experts.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr LayerKinds kLayerKinds{"sliding_attention", "sliding_window_pattern", "attention.sliding_window_pattern"};

/// A config gives the heads of global layers in two keys or, from recent versions of transformers, layer by layer.
Heads read_layer_heads(Builder& model, bool slides, int64_t usual_kv) {
  const Settings& settings = model.settings();
  const bool by_layer = settings.is_gguf() || settings.has("per_layer_config");
  const int64_t dim = read_head_dim(model, slides ? "attention.key_length_swa" : "attention.key_length",
                                    by_layer ? settings.count("attention.key_length_swa") : 512);
  const bool own_count = !slides && settings.flag("attention_k_eq_v");
  int64_t kv = settings.count("num_key_value_heads");
  if (own_count && !by_layer) kv = settings.count("num_global_key_value_heads", kv);
  if (!slides) model.state("num_global_key_value_heads", kv);
  if (!own_count && kv != usual_kv) model.cannot_write(kMlx, "its layers differ in their KV heads");
  return read_heads(model, dim, kv);
}

AttentionConfig read_attention(Builder& model, int64_t layer, int64_t usual_kv) {
  const Settings& settings = model.settings();
  const int64_t window = layer + 1 == model.layers() ? 0 : read_window(settings, kLayerKinds.is_local(settings, layer));
  AttentionConfig config{.heads = read_layer_heads(model, window > 0, usual_kv),
                         .scale = 1,
                         .window = window,
                         .qk_norm = true,
                         .v_norm = true};
  config.rotary = read_rotary(model, config.heads.dim, window > 0);
  // GGUF does not say which models attend both ways within an image: those with no inputs for each layer do.
  config.joint_spans = window > 0 && (settings.is_gguf() ? !model.network().layer_inputs
                                                         : settings.text("use_bidirectional_attention") == "vision");
  config.v_is_k = window == 0 && (settings.is_gguf() ? !model.has("attn_v.weight") && !model.has("attn_qkv.weight")
                                                     : settings.flag("attention_k_eq_v"));
  return config;
}

/// The last layers have no keys and values of their own: each reads the last earlier cache of its kind.
class SharedCaches {
 public:
  explicit SharedCaches(Builder& model)
      : first_reader_(model.layers() - model.settings().count_or_zero(kKey)), model_(&model) {
    model.state(kKey, model.layers() - first_reader_);
  }

  void assign(int64_t layer, AttentionConfig& config) {
    const std::vector<CacheShape>& caches = model_->network().caches;
    std::optional<size_t>& last = last_[config.window > 0 ? 1 : 0];
    if (layer < first_reader_) {
      last = caches.size();
      return;
    }
    if (!last || caches[*last] != CacheShape{config.heads.kv, config.heads.dim, config.window}) {
      model_->settings().refuse(kKey, fmt::format("leaves layer {} with no earlier cache of its kind", layer));
    }
    config.cache = last;
    config.has_kv = false;
  }

 private:
  static constexpr const char* kKey = "attention.shared_kv_layers";

  int64_t first_reader_;
  Builder* model_;
  std::array<std::optional<size_t>, 2> last_;  // global, sliding
};

/// (norm(project(x) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2), with `width` columns for each layer.
void read_layer_inputs(Builder& model, int64_t width) {
  constexpr float kHalfRoot = std::numbers::sqrt2_v<float> / 2;
  const int64_t all = width * model.layers();
  // Conversion to GGUF cuts the embedding down to the tokenizer's size, but not this table.
  const int64_t tokens = std::max(model.rows_of("per_layer_token_embd.weight"), model.network().vocab);
  model.state("vocab_size_per_layer_input", tokens);
  const Linear table = model.linear({{"per_layer_token_embd", tokens}}, all);
  const Linear project = model.linear({{"per_layer_model_proj", all}}, model.hidden());
  RmsWeight norm = model.norm("per_layer_proj_norm", width, kHalfRoot);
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
  const Linear gate = model.linear({{"inp_gate", width}}, model.hidden());
  const Linear project = model.linear({{"proj", model.hidden()}}, width);
  const Activation activation = read_activation(model);
  return {[=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor inner = g.activation(x.rows, width);
    const Tensor input = g.layer_inputs().col_range(layer * width, width);
    g.add(Matmul{.x = x, .w = g[gate.weight], .y = inner, .bias = g[gate.bias]});
    g.add(Elementwise{.a = inner, .b = input, .y = inner, .activation = activation});
    g.add(
        Matmul{.x = inner, .w = g[project.weight], .y = out.y, .bias = g[project.bias], .accumulate = out.accumulate});
  }};
}

Branch read_experts(Builder& model) {
  const MlpConfig mlp = read_mlp_config(model, "pre_ffw_norm_2", "expert_feed_forward_length");
  const float gain = 1 / std::sqrt(static_cast<float>(model.hidden()));
  return expert_mlp(model, mlp,
                    {.norm = {model.vector("ffn_gate_inp.scale", model.hidden(), gain), mlp.norm.eps},
                     .expert_scales = model.vector("ffn_down_exps.scale", model.count("expert_count"))});
}

/// The dense MLP and the experts run side by side, each with a norm of its own after it.
Block dense_and_experts(Builder& model, const Branch& dense, const PostNorm& post) {
  const Branch experts = read_experts(model);
  const RmsWeight dense_norm = model.norm("post_ffw_norm_1", model.hidden());
  const RmsWeight expert_norm = model.norm("post_ffw_norm_2", model.hidden());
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
  MlpConfig config =
      read_mlp_config(model, "ffn_norm", settings.is_gguf() ? "feed_forward_length" : "intermediate_size");
  if (model.flag("use_double_wide_mlp") && shares_cache) config.width *= 2;
  model.state("feed_forward_length", config.width);
  const Branch dense = gated_mlp(model, config);
  const PostNorm post(model, "post_ffw_norm", keep);
  const bool has_experts = settings.is_gguf() ? model.has("ffn_gate_inp.weight") : settings.flag("enable_moe_block");
  return has_experts ? dense_and_experts(model, dense, post) : post.after(dense);
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  if (const char* key = "rope_parameters.full_attention"; !settings.is_gguf() && !settings.has(key))
    settings.refuse(key, "is missing");
  const char* input_key = "embedding_length_per_layer_input";
  const int64_t input_width = settings.is_gguf() && !settings.has(input_key) ? 0 : settings.count_or_zero(input_key);
  model.state(input_key, input_width);
  model.state("vocab_size_per_layer_input", model.network().vocab);
  if (input_width > 0) read_layer_inputs(model, input_width);

  const int64_t usual_kv = model.count("num_key_value_heads");
  SharedCaches caches(model);
  std::vector<bool> sliding;
  model.for_each_layer([&](int64_t layer) {
    AttentionConfig config = read_attention(model, layer, usual_kv);
    sliding.push_back(config.window > 0);
    caches.assign(layer, config);
    const Branch mix = attention(model, config);
    model.add(PostNorm(model, "post_attention_norm").after(mix));
    // It multiplies the whole stream at the end of the layer, so the layer's last block takes it.
    const float keep = model.has("layer_output_scale.weight") ? model.floats("layer_output_scale.weight", {1})[0] : 1;
    model.add(feed_forward(model, !config.has_kv, input_width > 0 ? 1 : keep));
    if (input_width == 0) return;
    const Branch input = layer_input(model, layer, input_width);
    model.add(PostNorm(model, "post_norm", keep).after(input));
  });
  kLayerKinds.state(model, sliding);
  if (model.network().window() == 0) model.cannot_write(kGguf, "it has no sliding layer");

  model.network().embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
  model.state("final_logit_softcapping", {});  // or mlx-lm would take a cap of its own
  if (settings.has("final_logit_softcapping"))
    model.network().logit_cap = static_cast<float>(model.real("final_logit_softcapping"));
  read_head(model);
}

}  // namespace

std::vector<Family> gemma4_families() {
  // clang-format off
  const Family gemma4{
      .gguf = "gemma4", .model_types = "gemma4{_text,}", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 131072},
          {"", "use_bidirectional_attention", {}, 0, "{vision,false}"},
          {"activation", "hidden_activation", "gelu_pytorch_tanh", kFixedInGguf, kActivations},
          {"feed_forward_length", "", {}, kByLayer}, {"", "intermediate_size"}, {"", "use_double_wide_mlp"},
          {"expert_used_count", "top_k_experts"}, {"", "enable_moe_block"},
          {"attention.head_count", "num_attention_heads", 8, kByLayer}, {"attention.head_count_kv", "", {}, kByLayer},
          {"", "num_key_value_heads", 4}, {"", "num_global_key_value_heads"}, {"", "attention_k_eq_v"},
          {"attention.sliding_window", "sliding_window", 512},
          {"attention.sliding_window_pattern", ""}, {"", "sliding_window_pattern", 6},
          {"attention.key_length", "global_head_dim"}, {"", "per_layer_config"},
          {"attention.key_length_swa", "head_dim", 256}, {"attention.value_length_swa", ""},
          {"attention.shared_kv_layers", "num_kv_shared_layers"},
          {"embedding_length_per_layer_input", "hidden_size_per_layer_input", 256}, {"", "vocab_size_per_layer_input"},
          {"rope.freq_base", "rope_theta", 1e6, kAmongRope}, {"", "rope_parameters.full_attention"}},
      .tensors = {
          {"per_layer_token_embd", "embed_tokens_per_layer"}, {"per_layer_model_proj", "per_layer_model_projection"},
          {"per_layer_proj_norm", "per_layer_projection_norm"}, {"post_attention_norm", "post_attention_layernorm"},
          {"ffn_norm", "pre_feedforward_layernorm"}, {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
          {"post_ffw_norm_1", "post_feedforward_layernorm_1"}, {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
          {"post_ffw_norm", "post_feedforward_layernorm"}, {"layer_output_scale.weight", "layer_scalar"},
          {"ffn_gate_inp", "router.proj"}, {"ffn_gate_inp.scale", "router.scale"},
          {"ffn_gate.#", "{,moe.}experts.#.gate_proj"}, {"ffn_gate_exps", "experts.switch_glu.gate_proj"},
          {"ffn_up.#", "{,moe.}experts.#.up_proj"}, {"ffn_up_exps", "experts.switch_glu.up_proj"},
          {"ffn_down.#", "{,moe.}experts.#.down_proj"}, {"ffn_down_exps", "experts.{switch_glu.,}down_proj"},
          {"ffn_gate_up_exps", "experts.{switch_glu.,}gate_up_proj"},
          {"ffn_down_exps.scale", "router.per_expert_scale"}, {"post_norm", "post_per_layer_input_norm"},
          {"inp_gate", "per_layer_input_gate"}, {"proj", "per_layer_projection"}},
      .mlx = {.model_type = "gemma4_text", .python_class = "Gemma4ForCausalLM", .from_gguf = false,
              .reads_rope_parameters = true, .overflows_f16 = true},
      .rope_tensor = RopeTensor::always};
  // clang-format on

  Family unified = gemma4;  // differs only in its fallbacks
  unified.model_types = "gemma4_unified{_text,}";
  unified.settings.push_back({"attention.sliding_window", "sliding_window", 1024});
  unified.settings.push_back({"embedding_length_per_layer_input", "hidden_size_per_layer_input", 0});
  unified.settings.push_back({"", "use_bidirectional_attention", "vision", 0, "{vision,false}"});
  return {gemma4, unified};
}

}  // namespace bitmill
