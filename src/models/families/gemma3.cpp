// Gemma 3: a norm before and after each branch, and sliding layers between the global ones.
#include <cmath>

#include "models/families/gemma.h"

namespace bitmill {
namespace gemma {

void read_ends(Builder& model) {
  Network& network = model.network();
  const Name soft_cap{"final_logit_softcapping", "final_logit_softcapping"};
  network.embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
  network.logit_cap = static_cast<float>(model.settings().real(soft_cap).value_or(0));
  read_head(model);
}

int64_t read_layer_window(const Settings& settings, int64_t layer, int64_t fallback) {
  const Name pattern{"attention.sliding_window_pattern", "sliding_window_pattern"};
  const bool slides =
      settings.is_list(pattern) ? settings.integer(pattern) != 0 : (layer + 1) % settings.count(pattern, 6) != 0;
  if (!settings.is_gguf()) return read_window(settings, slides, fallback);
  const Name window{"attention.sliding_window", ""};
  return slides && settings.integer(window).value_or(0) != 0 ? settings.count(window) : 0;
}

Rotary read_layer_rotary(Builder& model, const AttentionConfig& config) {
  return config.window > 0 ? read_rotary(model, config.heads.dim, 1e4, RotaryLayers::sliding)
                           : read_rotary(model, config.heads.dim, 1e6, RotaryLayers::global);
}

Block attention_block(Builder& model, const AttentionConfig& config) {
  const Branch branch = attention(model, config);
  return PostNorm(model, {"post_attention_norm", "post_attention_layernorm"}).after(branch);
}

Activation read_activation(const Settings& settings) {
  return bitmill::read_activation(settings, "hidden_activation", Activation::gelu_tanh);
}

MlpConfig read_mlp_config(Builder& model) {
  return {.norm = model.norm({"ffn_norm", "pre_feedforward_layernorm"}, model.hidden()),
          .width = model.settings().count({"feed_forward_length", "intermediate_size"}),
          .activation = read_activation(model.settings())};
}

PostNorm read_mlp_post_norm(Builder& model, float keep) {
  return {model, {"post_ffw_norm", "post_feedforward_layernorm"}, keep};
}

}  // namespace gemma
namespace {

/// GGUF does not store it. The 27B model, known by its 62 layers, is the only one where it is not the head size.
double read_query_scalar(Builder& model, const Heads& heads) {
  if (!model.settings().is_gguf()) return model.settings().real({"", "query_pre_attn_scalar"}).value_or(256);
  return static_cast<double>(model.layers() == 62 ? model.hidden() / heads.queries : heads.dim);
}

}  // namespace

void describe_gemma3(Builder& model) {
  const Settings& settings = model.settings();
  if (const Name key{"", "use_bidirectional_attention"}; settings.boolean(key).value_or(false)) {
    settings.refuse(key, "is set; Gemma is supported only as a decoder", ErrorKind::unsupported);
  }
  if (!settings.is_gguf()) model.offset_norms(1);  // conversion to GGUF has added it
  AttentionConfig config{.heads = read_heads(model, gemma::kDefaultHeads), .qk_norm = true};
  config.scale = static_cast<float>(1 / std::sqrt(read_query_scalar(model, config.heads)));
  model.for_each_layer([&](int64_t layer) {
    config.window = gemma::read_layer_window(settings, layer, 4096);
    config.rotary = gemma::read_layer_rotary(model, config);
    model.add(gemma::attention_block(model, config));
    const Branch mlp = gated_mlp(model, gemma::read_mlp_config(model));
    model.add(gemma::read_mlp_post_norm(model).after(mlp));
  });
  gemma::read_ends(model);
}

}  // namespace bitmill
