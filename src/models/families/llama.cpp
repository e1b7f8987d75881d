// Llama, with Mistral and SmolLM, and Mixtral, which is Mistral with experts in place of each MLP.
#include "models/families.h"

namespace bitmill {
namespace {

AttentionConfig read_llama_attention(Builder& model, double default_rope_base) {
  AttentionConfig config{.heads = read_heads(model)};
  config.rotary = read_rotary(model, config.heads.dim, default_rope_base);
  // Conversion to GGUF interleaves the two halves of each head of Q and K.
  if (model.settings().is_gguf()) config.rotary.adjacent = true;
  return config;
}

}  // namespace

void describe_llama(Builder& model) {
  const Settings& settings = model.settings();
  if (settings.integer({"expert_count", ""}).value_or(0) > 0) {  // GGUF files call Mixtral "llama" too
    describe_mixtral(model);
    return;
  }
  AttentionConfig config = read_llama_attention(model, 1e4);
  model.for_each_layer([&](int64_t) {
    config.heads = read_heads(model, {.dim = config.heads.dim}, {});  // pruned models vary the counts by layer
    config.window = read_window(settings, settings.architecture() == "mistral");
    model.add(residual(attention(model, config)));
    model.add(residual(gated_mlp(model, read_mlp_config(model))));
  });
  read_head(model);
}

void describe_mixtral(Builder& model) {
  const Settings& settings = model.settings();
  AttentionConfig config = read_llama_attention(model, 1e6);
  model.for_each_layer([&](int64_t) {
    config.window = read_window(settings, true);
    model.add(residual(attention(model, config)));
    // transformers 5 calls every expert block "mlp".
    const RouterConfig router{.experts = settings.count({"expert_count", "num_local_experts"}),
                              .module = model.has({"", "mlp.gate.weight"}) ? "mlp." : "block_sparse_moe."};
    model.add(residual(expert_mlp(model, read_mlp_config(model), router)));
  });
  read_head(model);
}

}  // namespace bitmill
