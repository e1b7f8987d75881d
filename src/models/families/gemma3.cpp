// Gemma 3: a norm before and after each branch, and sliding layers between the global ones.
// EmbeddingGemma is the same with attention both ways, and a pooling in place of the head.
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr std::string_view kEmbedder = "gemma-embedding";
constexpr LayerKinds kLayerKinds{"sliding_attention", "attention.sliding_window_pattern",
                                 "attention.sliding_window_pattern"};

/// GGUF does not store it. The 27B model, known by its 62 layers, is the only one where it is not the head size.
float read_scale(Builder& model, const Heads& heads) {
  const auto in_gguf = static_cast<double>(model.layers() == 62 ? model.hidden() / heads.queries : heads.dim);
  const double scalar = model.settings().is_gguf() ? in_gguf : model.settings().real("query_pre_attn_scalar");
  const bool is_whole = scalar == std::floor(scalar) && scalar < 1e9;  // transformers refuses 256.0
  model.state("query_pre_attn_scalar", is_whole ? SettingValue(static_cast<int64_t>(scalar)) : scalar);
  if (scalar != in_gguf)
    model.cannot_write(kGguf, fmt::format("there is no key for an attention scale other than 1/sqrt({})", in_gguf));
  return static_cast<float>(1 / std::sqrt(scalar));
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const bool embeds = settings.family().gguf == kEmbedder;
  AttentionConfig config{.heads = read_heads(model), .causal = !embeds, .joint_spans = true, .qk_norm = true};
  config.scale = read_scale(model, config.heads);
  std::vector<bool> sliding;
  model.for_each_layer([&](int64_t layer) {
    const int64_t window = read_window(settings, kLayerKinds.is_local(settings, layer));
    config.window = embeds && window > 0 ? window / 2 + 1 : window;  // half of it lies on each side
    sliding.push_back(config.window > 0);
    config.rotary = read_rotary(model, config.heads.dim, sliding.back());
    const Branch mix = attention(model, config);
    if (embeds && window > 0) model.state("attention.sliding_window", window);
    if (embeds) config.cache = 0;  // no later step reads a layer's keys, so one cache serves all layers
    model.add(PostNorm(model, "post_attention_norm").after(mix));
    const Branch mlp = gated_mlp(model, read_mlp_config(model));
    model.add(PostNorm(model, "post_ffw_norm").after(mlp));
  });
  kLayerKinds.state(model, sliding);
  model.network().embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
  if (embeds) model.state("attention.causal", false);
  if (embeds) return read_pooled_head(model);
  if (settings.has("final_logit_softcapping"))
    model.network().logit_cap = static_cast<float>(model.real("final_logit_softcapping"));
  read_head(model);
}

}  // namespace

std::vector<Family> gemma3_families() {
  // clang-format off
  const Family gemma3{
      .gguf = "gemma3", .model_types = "gemma3{_text,}", .describe = describe,
      .settings = {  // the configs of multimodal models rely on these fallbacks
          {"context_length", "max_position_embeddings", 131072}, {"", "use_bidirectional_attention", {}, 0, "false"},
          {"activation", "hidden_activation", "gelu_pytorch_tanh", kFixedInGguf, kActivations},
          {"attention.head_count", "num_attention_heads", 8}, {"attention.head_count_kv", "num_key_value_heads", 4},
          {"attention.key_length", "head_dim", 256}, {"", "query_pre_attn_scalar", 256},
          {"rope.freq_base", "rope_theta", 1e6, kAmongRope}, {"attention.sliding_window", "sliding_window", 4096},
          {"attention.sliding_window_pattern", "sliding_window_pattern", 6}},
      .tensors = {
          {"post_attention_norm", "post_attention_layernorm"},
          {"ffn_norm", "pre_feedforward_layernorm"}, {"post_ffw_norm", "post_feedforward_layernorm"}},
      .rewrites = {{kHf | kMlx, Change::less_one, "{attn,attn_q,attn_k,post_attention,ffn,post_ffw,output}_norm"}},
      .mlx = {.model_type = "gemma3_text", .python_class = "Gemma3ForCausalLM",
              .ignores = "{activation,final_logit_softcapping}", .overflows_f16 = true}};

  Family embedder = with_pooling(gemma3);  // later rows replace earlier ones
  embedder.gguf = kEmbedder;
  embedder.model_types = "gemma3_text";
  embedder.hf_marker = "use_bidirectional_attention";
  embedder.settings.insert(embedder.settings.end(), {
      {"", "use_bidirectional_attention"}, {"attention.causal", "", {}, 0, "0"}, {"pooling_type", "", 1, 0, "{1,2,3}"}});
  // clang-format on
  return {embedder, gemma3};
}

}  // namespace bitmill
