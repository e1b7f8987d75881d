// Qwen2 (Llama with biases on Q, K and V), Qwen3 (a norm on each head of Q and K instead), and Qwen3 with experts.
#include "models/blocks.h"

namespace bitmill {
namespace {

Branch experts(Builder& model) {
  // A config that is silent means off; GGUF always means on.
  const Settings& settings = model.settings();
  const bool renormalize = settings.is_gguf() || (settings.has("norm_topk_prob") && settings.flag("norm_topk_prob"));
  model.state("norm_topk_prob", renormalize);
  return expert_mlp(model, read_mlp_config(model, "ffn_norm", "expert_feed_forward_length"), {renormalize});
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const bool has_experts = settings.family().gguf == "qwen3moe";
  const int64_t first_sliding = has_experts ? 0 : settings.count_or_zero("max_window_layers");
  AttentionConfig config{.heads = read_heads(model), .qk_norm = settings.family().gguf != "qwen2"};
  config.rotary = read_rotary(model, config.heads.dim);
  model.for_each_layer([&](int64_t layer) {
    config.window = settings.flag("use_sliding_window") ? read_window(settings, layer >= first_sliding) : 0;
    model.add(residual(attention(model, config)));
    const bool dense = !has_experts || is_dense_layer(model, layer);
    model.add(residual(dense ? gated_mlp(model, read_mlp_config(model)) : experts(model)));
  });
  read_head(model);
}

}  // namespace

std::vector<Family> qwen_families() {
  const std::vector<Setting> settings = {{"", "use_sliding_window"}, {"", "max_window_layers", 28}};
  const auto family = [&](const char* gguf, const char* type, const char* python_class, Names ignored) {
    return Family{gguf, type, describe, settings, {}, {}, {type, python_class, ignored}};
  };
  return {family("qwen2", "qwen2", "Qwen2ForCausalLM", "{activation,attention.sliding_window}"),
          family("qwen3", "qwen3", "Qwen3ForCausalLM", "{activation,attention.sliding_window}"),
          family("qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM", "{activation,attention.sliding_window,rope_scaling}")};
}

}  // namespace bitmill
