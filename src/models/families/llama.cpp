// Llama, with Mistral and SmolLM, and Mixtral, which is Mistral with experts in place of each MLP.
#include "models/blocks.h"

namespace bitmill {
namespace {

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const bool has_experts = settings.family().model_types == "mixtral";
  const bool slides = settings.architecture() != "llama";
  const int64_t dim = read_head_dim(model);
  const Rotary rotary = read_rotary(model, dim);
  model.for_each_layer([&](int64_t) {
    // Pruned models vary the counts of heads by layer.
    const AttentionConfig config{
        .heads = read_heads(model, dim), .rotary = rotary, .window = read_window(settings, slides)};
    model.add(residual(attention(model, config)));
    const MlpConfig mlp = read_mlp_config(model);
    model.add(residual(has_experts ? expert_mlp(model, mlp) : gated_mlp(model, mlp)));
  });
  read_head(model);

  // mlx-lm must be told of biases. It does follow a window whose layers are listed.
  if (settings.is_gguf()) {
    model.state("attention_bias", model.has("blk.0.attn_q.bias") || model.has("blk.0.attn_qkv.bias"));
    model.state("mlp_bias", model.has("blk.0.ffn_up.bias"));
  }
  if (settings.has("layer_types") && !has_experts) model.inventory().settings.erase("attention.sliding_window");
}

}  // namespace

std::vector<Family> llama_families() {
  const Family llama{
      .gguf = "llama",
      .model_types = "llama",
      .describe = describe,
      .settings = {{"", "attention_bias"}, {"", "mlp_bias"}},
      .rewrites = {{kGguf, Change::paired_rows, "attn_{q,k}"}},
      .mlx = {"llama", "LlamaForCausalLM"},
      .wrapper = "{idefics3,smolvlm}",
      .rope_tensor = RopeTensor::if_no_key_fits,
  };

  Family mistral = llama;
  mistral.model_types = "mistral";
  mistral.wrapper = "mistral3";
  mistral.mlx = {"mistral", "MistralForCausalLM", "{activation,attention.sliding_window}"};

  Family mixtral = llama;
  mixtral.model_types = "mixtral";
  mixtral.wrapper = {};
  mixtral.gguf_marker = "expert_count";
  mixtral.settings.push_back({"expert_count", "num_local_experts"});
  mixtral.settings.push_back({"rope.freq_base", "rope_theta", 1e6, kAmongRope});
  mixtral.tensors = {
      {"ffn_gate_inp", "{block_sparse_moe,mlp}.gate"},  // transformers 5 calls every block of experts "mlp"
      {"ffn_gate_exps", "{block_sparse_moe,mlp}.switch_mlp.gate_proj"},
      {"ffn_up_exps", "{block_sparse_moe,mlp}.switch_mlp.up_proj"},
      {"ffn_down_exps", "{block_sparse_moe,mlp}.{switch_mlp,experts}.down_proj"},
      {"ffn_gate_up_exps", "{block_sparse_moe,mlp}.{switch_mlp,experts}.gate_up_proj"},
      {"ffn_gate.#", "{block_sparse_moe,mlp}.experts.#.{w1,gate_proj}"},
      {"ffn_up.#", "{block_sparse_moe,mlp}.experts.#.{w3,up_proj}"},
      {"ffn_down.#", "{block_sparse_moe,mlp}.experts.#.{w2,down_proj}"},
  };
  mixtral.mlx = {"mixtral", "MixtralForCausalLM", "{activation,attention.sliding_window,rope_scaling}"};
  return {mixtral, llama, mistral};
}

}  // namespace bitmill
