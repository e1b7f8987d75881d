// GPT-2: learned positions, and LayerNorm before attention and before a plain MLP.
#include <cmath>

#include "models/families.h"
#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

float read_scale(const Settings& settings, int64_t head_dim, int64_t layer) {
  float scale = 1;
  if (settings.boolean({"", "scale_attn_weights"}).value_or(true)) scale /= std::sqrt(static_cast<float>(head_dim));
  if (settings.boolean({"", "scale_attn_by_inverse_layer_idx"}).value_or(false)) scale /= static_cast<float>(layer + 1);
  return scale;
}

}  // namespace

void describe_gpt2(Builder& model) {
  const Settings& settings = model.settings();
  const int64_t hidden = model.hidden();
  const int64_t width = settings.count({"feed_forward_length", "n_inner"}, 4 * hidden);
  const double eps = settings.real({"attention.layer_norm_epsilon", "layer_norm_epsilon"}).value_or(1e-5);
  const Activation activation = read_activation(settings, "activation_function", Activation::gelu_tanh);
  const Heads heads = read_heads(model);

  model.add(learned_positions(model, {"position_embd", "wpe"}));
  model.for_each_layer([&](int64_t layer) {
    for (const char* mask : {"attn.bias", "attn.masked_bias"}) model.skip({"", mask});
    // Hugging Face files hold a layer's matrices as [inputs, outputs]; conversion to GGUF or MLX turns them.
    const Name qkv{"attn_qkv", "attn.c_attn"};
    const bool transposed = model.checkpoint().tensor(model.full_name(qkv + ".weight")).matrix.rows == hidden;
    const auto linear = [&](const Name& name, int64_t outputs, int64_t inputs) {
      return model.linear({{name, outputs}}, inputs,
                          {.arrangement = transposed ? Arrangement::transposed : Arrangement::as_stored});
    };
    const AttentionWeights weights{.qkv = linear(qkv, 3 * hidden, hidden),
                                   .output = linear({"attn_output", "attn.c_proj"}, hidden, hidden)};
    const Branch mix = attention(model, {.heads = heads, .scale = read_scale(settings, heads.dim, layer)}, weights);
    model.add(LayerNorm(model, {"attn_norm", "ln_1"}, eps).before(mix));
    const Linear up = linear({"ffn_up", "mlp.c_fc"}, width, hidden);
    const Linear down = linear({"ffn_down", "mlp.c_proj"}, hidden, width);
    model.add(LayerNorm(model, {"ffn_norm", "ln_2"}, eps).before(plain_mlp(up, activation, down)));
  });
  model.add(LayerNorm(model, {"output_norm", "ln_f"}, eps).in_place());
  model.read_output();
}

}  // namespace bitmill
