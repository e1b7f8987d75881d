// Qwen2 (Llama with biases on Q, K and V), Qwen3 (a norm on each head of Q and K instead), and Qwen3 with experts.
#include "models/families.h"

namespace bitmill {
namespace {

bool uses_window(const Settings& settings) { return settings.boolean({"", "use_sliding_window"}).value_or(false); }

AttentionConfig read_qwen_attention(Builder& model, bool qk_norm) {
  const Heads heads = read_heads(model);
  return {.heads = heads, .rotary = read_rotary(model, heads.dim, 1e4), .qk_norm = qk_norm};
}

void describe_dense(Builder& model, bool qk_norm) {
  const Settings& settings = model.settings();
  const int64_t first_sliding = settings.integer({"", "max_window_layers"}).value_or(28);
  AttentionConfig config = read_qwen_attention(model, qk_norm);
  model.for_each_layer([&](int64_t layer) {
    config.window = uses_window(settings) ? read_window(settings, layer >= first_sliding) : 0;
    model.add(residual(attention(model, config)));
    model.add(residual(gated_mlp(model, read_mlp_config(model))));
  });
  read_head(model);
}

}  // namespace

void describe_qwen2(Builder& model) { describe_dense(model, false); }

void describe_qwen3(Builder& model) { describe_dense(model, true); }

void describe_qwen3_moe(Builder& model) {
  const Settings& settings = model.settings();
  const bool old_key = settings.has({"", "num_experts"});  // transformers 5 renamed it
  const RouterConfig router{.experts = settings.count({"expert_count", old_key ? "num_experts" : "num_local_experts"}),
                            .renormalize = settings.boolean({"", "norm_topk_prob"}).value_or(settings.is_gguf())};
  const Name expert_width{"expert_feed_forward_length", "moe_intermediate_size"};
  const int64_t sparse_step = settings.count({"", "decoder_sparse_step"}, 1);
  AttentionConfig config = read_qwen_attention(model, true);
  model.for_each_layer([&](int64_t layer) {
    config.window = uses_window(settings) ? read_window(settings, true) : 0;
    model.add(residual(attention(model, config)));
    const bool dense = settings.lists_layer("mlp_only_layers") || (layer + 1) % sparse_step != 0;
    model.add(residual(dense ? gated_mlp(model, read_mlp_config(model))
                             : expert_mlp(model, read_mlp_config(model, expert_width), router)));
  });
  read_head(model);
}

}  // namespace bitmill
