// The side of CLIP and SigLIP that embeds texts: LayerNorm before attention and before a plain MLP, and a projection of
// the last row. SigLIP's is not causal, and was trained on texts that are padded to its whole context.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/layer_norm_blocks.h"
#include "models/padded_attention.h"

namespace bitmill {
namespace {

std::string read_pad_token(const Checkpoint& checkpoint) {
  const std::filesystem::path file = checkpoint.folder() / "tokenizer_config.json";
  std::string token = "</s>";
  if (std::error_code ignored; !exists(file, ignored)) return token;
  reading_json("pad_token of " + file.string(), [&] {
    const Json named = read_json_file(file).value("pad_token", Json(token));
    (named.is_object() ? named.at("content") : named).get_to(token);
  });
  return token;
}

void describe(Builder& model) {
  const bool is_siglip = model.settings().architecture() == "siglip";
  const int64_t hidden = model.hidden();
  const int64_t width = model.count("feed_forward_length");
  const Activation activation = read_activation(model);
  const int64_t heads = model.count("attention.head_count");
  if (!PaddedAttention::supports(hidden, heads)) {
    model.settings().refuse("attention.head_count", "must give heads whose size is a multiple of 4, up to 512");
  }
  const PaddedAttention attention(model.network().weights, hidden, heads, /*causal=*/!is_siglip);
  model.network().caches = {attention.cache()};

  model.add(learned_positions(model));
  model.for_each_layer([&](int64_t) {
    const Linear qkv = model.linear({{"attn_q", hidden}, {"attn_k", hidden}, {"attn_v", hidden}}, hidden);
    const Branch mix = attention.between(qkv, model.linear({{"attn_output", hidden}}, hidden));
    model.add(LayerNorm(model, "attn_norm").before(mix));
    const Linear up = model.linear({{"ffn_up", width}}, hidden);
    const Linear down = model.linear({{"ffn_down", hidden}}, width);
    model.add(LayerNorm(model, "ffn_norm").before(plain_mlp(up, activation, down)));
  });
  model.add(LayerNorm(model, "output_norm").in_place());

  const Linear head = model.linear({{"output", std::max<int64_t>(model.rows_of("output.weight"), 1)}}, hidden);
  model.network().output = Output::embedding;
  Pooling& pooling = model.network().pooling.emplace(Pooling{.kind = Pooling::Kind::last_token, .normalize = true});
  pooling.dense.push_back({head.weight, head.bias, head.outputs});
  if (is_siglip) pooling.pad_token = read_pad_token(model.checkpoint());
}

}  // namespace

std::vector<Family> clip_families() {
  // clang-format off
  const Family clip{
      .model_types = "clip", .describe = describe,
      .settings = {
          {"block_count", "num_hidden_layers", 12}, {"context_length", "max_position_embeddings", 77},
          {"embedding_length", "hidden_size", 512}, {"feed_forward_length", "intermediate_size", 2048},
          {"attention.head_count", "num_attention_heads", 8}, {"attention.layer_norm_epsilon", "layer_norm_eps", 1e-5},
          {"activation", "hidden_act", "quick_gelu", 0, "{quick_gelu,gelu,gelu_new,gelu_pytorch_tanh}"}},
      .tensors = {
          {"token_embd", "embeddings.token_embedding"}, {"position_embd", "embeddings.position_embedding"},
          {"blk", "encoder.layers"}, {"attn_norm", "layer_norm1"}, {"attn_output", "self_attn.out_proj"},
          {"ffn_norm", "layer_norm2"}, {"ffn_up", "mlp.fc1"}, {"ffn_down", "mlp.fc2"},
          {"output_norm", "final_layer_norm"}, {"output", "/{text_projection,text_model.head}"}},
      .to_gguf = false};

  Family siglip = clip;
  siglip.model_types = "siglip";
  siglip.settings.insert(siglip.settings.end(), {
      {"context_length", "max_position_embeddings", 64}, {"embedding_length", "hidden_size", 768},
      {"feed_forward_length", "intermediate_size", 3072}, {"attention.head_count", "num_attention_heads", 12},
      {"attention.layer_norm_epsilon", "layer_norm_eps", 1e-6},
      {"activation", "hidden_act", "gelu_pytorch_tanh", 0, "{gelu,gelu_new,gelu_pytorch_tanh}"}});
  // clang-format on
  return {clip, siglip};
}

}  // namespace bitmill
