// BERT: an encoder with learned positions, and LayerNorm after attention and after a plain MLP.
#include "base/error.h"
#include "models/families.h"
#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

void refuse_variants(const Settings& settings) {
  const Name positions{"", "position_embedding_type"};
  if (const auto kind = settings.string(positions); kind && *kind != "absolute") {
    settings.refuse(positions, fmt::format("is '{}'; only absolute is supported", *kind), ErrorKind::unsupported);
  }
  if (const Name decoder{"", "is_decoder"}; settings.boolean(decoder).value_or(false)) {
    settings.refuse(decoder, "is set; BERT is supported only as an encoder", ErrorKind::unsupported);
  }
}

/// Every token is of type 0.
VectorId read_token_type(Builder& model) {
  const Name table{"token_types.weight", "embeddings.token_type_embeddings.weight"};
  const std::string name = model.full_name(table);
  const StoredTensor& types = model.checkpoint().tensor(name);
  if (types.matrix.rows < 1 || types.matrix.cols != model.hidden()) {
    fail(ErrorKind::bad_file, "{}: the tensor {} has the shape {}, but the model's settings call for rows of {}",
         model.checkpoint().path().string(), name, types.shape_text(), model.hidden());
  }
  model.record(table, types.shape, {types.matrix});
  std::vector<float> row(model.hidden());
  decode_row(types.matrix, 0, row);
  return model.network().weights.add(row);
}

AttentionWeights read_attention(Builder& model) {
  const int64_t hidden = model.hidden();
  return {.qkv = model.linear({{{"attn_q", "attention.self.query"}, hidden},
                               {{"attn_k", "attention.self.key"}, hidden},
                               {{"attn_v", "attention.self.value"}, hidden}},
                              hidden),
          .output = model.linear({{{"attn_output", "attention.output.dense"}, hidden}}, hidden)};
}

}  // namespace

void describe_bert(Builder& model) {
  const Settings& settings = model.settings();
  refuse_variants(settings);
  const int64_t width = settings.count({"feed_forward_length", "intermediate_size"});
  const double eps = settings.real({"attention.layer_norm_epsilon", "layer_norm_eps"}).value_or(1e-12);
  const Activation activation = read_activation(settings, "hidden_act", Activation::gelu_erf);
  AttentionConfig config{.heads = read_heads(model), .causal = false};

  model.add(learned_positions(model, {"position_embd", "embeddings.position_embeddings"}, read_token_type(model)));
  model.add(LayerNorm(model, {"token_embd_norm", "embeddings.LayerNorm"}, eps).in_place());
  model.for_each_layer([&](int64_t) {
    model.add(residual(attention(model, config, read_attention(model))));
    config.cache = 0;  // no later step reads a layer's keys, so one cache serves all layers
    model.add(LayerNorm(model, {"attn_output_norm", "attention.output.LayerNorm"}, eps).in_place());
    const Linear up = model.linear({{{"ffn_up", "intermediate.dense"}, width}}, model.hidden());
    const Linear down = model.linear({{{"ffn_down", "output.dense"}, model.hidden()}}, width);
    model.add(residual(plain_mlp(up, activation, down)));
    model.add(LayerNorm(model, {"layer_output_norm", "output.LayerNorm"}, eps).in_place());
  });
  model.network().pooling = read_pooling(model.checkpoint());
}

}  // namespace bitmill
