// GPT-2: learned positions, and LayerNorm before attention and before a plain MLP.
#include <algorithm>
#include <cmath>

#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

void describe(Builder& model) {
  const int64_t hidden = model.hidden();
  const int64_t width = model.count("feed_forward_length", 4 * hidden);
  const Activation activation = read_activation(model);
  const Heads heads = read_heads(model);
  const float scale = model.flag("scale_attn_weights") ? 1 / std::sqrt(static_cast<float>(heads.dim)) : 1;
  const bool by_layer = model.flag("scale_attn_by_inverse_layer_idx");

  model.add(learned_positions(model));
  model.for_each_layer([&](int64_t layer) {
    for (const char* unused : {"mask", "mask_value"}) model.skip(unused);
    const AttentionWeights weights{.qkv = model.linear({{"attn_qkv", 3 * hidden}}, hidden),
                                   .output = model.linear({{"attn_output", hidden}}, hidden)};
    const Branch mix =
        attention(model, {.heads = heads, .scale = scale / static_cast<float>(by_layer ? layer + 1 : 1)}, weights);
    model.add(LayerNorm(model, "attn_norm").before(mix));
    const Linear up = model.linear({{"ffn_up", width}}, hidden);
    const Linear down = model.linear({{"ffn_down", hidden}}, width);
    model.add(LayerNorm(model, "ffn_norm").before(plain_mlp(up, activation, down)));
  });
  model.add(LayerNorm(model, "output_norm").in_place());
  model.read_output();
  model.state("n_ctx", model.network().context);
  if (model.network().head.index != model.network().embedding.index)
    model.cannot_write(kMlx, "mlx-lm's GPT-2 has no head but its embedding");
}

bool converted_by_mlx(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors(), [](const StoredTensor& tensor) {
    return tensor.name.ends_with("c_attn.weight") && tensor.matrix.rows > tensor.matrix.cols;
  });
}

}  // namespace

std::vector<Family> gpt2_families() {
  // clang-format off
  return {{
      .gguf = "gpt2", .model_types = "gpt2", .describe = describe,
      .settings = {
          {"block_count", "n_layer"}, {"context_length", "n_positions", 1024}, {"", "n_ctx"},
          {"embedding_length", "n_embd"}, {"feed_forward_length", "n_inner"},
          {"activation", "activation_function", "gelu_new", kFixedInGguf, kActivations},
          {"attention.head_count", "n_head"}, {"attention.head_count_kv", ""}, {"attention.key_length", ""},
          {"attention.layer_norm_epsilon", "layer_norm_epsilon", 1e-5},
          {"", "scale_attn_weights", true, kFixedInGguf}, {"", "scale_attn_by_inverse_layer_idx", false, kFixedInGguf}},
      .tensors = {
          {"token_embd", "wte"}, {"position_embd", "wpe"}, {"blk", "h"}, {"output_norm", "ln_f"},
          {"attn_norm", "ln_1"}, {"attn_qkv", "attn.c_attn"}, {"attn_output", "attn.c_proj"},
          {"mask", "attn.bias"}, {"mask_value", "attn.masked_bias"},
          {"ffn_norm", "ln_2"}, {"ffn_up", "mlp.c_fc"}, {"ffn_down", "mlp.c_proj"}},
      .rewrites = {{kHf, Change::transposed, "{attn_qkv,attn_output,ffn_up,ffn_down}"}},
      .mlx = {"gpt2", "GPT2LMHeadModel", "{activation,scale_attn_weights,scale_attn_by_inverse_layer_idx}"},
      .converted_by_mlx = converted_by_mlx}};
  // clang-format on
}

}  // namespace bitmill
