// Llama, with Mistral and SmolLM, and Mixtral, which is Mistral with experts in place of each MLP.
#include "models/families.h"

namespace bitmill {
namespace {

AttentionConfig read_llama_attention(Builder& model, double default_rope_base) {
  AttentionConfig attention = read_attention_config(model, default_rope_base);
  // Conversion to GGUF interleaves the two halves of each head of Q and K.
  if (model.settings().is_gguf()) attention.rotary.adjacent = true;
  return attention;
}

}  // namespace

void describe_llama(Builder& model) {
  const Settings& settings = model.settings();
  if (settings.integer({"expert_count", ""}).value_or(0) > 0) {  // GGUF files call Mixtral "llama" too
    describe_mixtral(model);
    return;
  }
  AttentionConfig attention = read_llama_attention(model, 1e4);
  model.for_each_layer([&](int64_t) {
    attention.window = read_window(settings, settings.architecture() == "mistral");
    model.add(attention_block(model, attention));
    model.add(mlp_block(model));
  });
}

void describe_mixtral(Builder& model) {
  const Settings& settings = model.settings();
  AttentionConfig attention = read_llama_attention(model, 1e6);
  model.for_each_layer([&](int64_t) {
    attention.window = read_window(settings, true);
    model.add(attention_block(model, attention));
    model.add(expert_block(model, {.experts = settings.count({"expert_count", "num_local_experts"}),
                                   .width = settings.count({"feed_forward_length", "intermediate_size"}),
                                   .module = "block_sparse_moe"}));
  });
}

}  // namespace bitmill
