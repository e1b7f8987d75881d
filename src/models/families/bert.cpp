// BERT: an encoder with learned positions, and LayerNorm after attention and after a plain MLP.
#include <algorithm>

#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

constexpr int64_t kRank = 4;  // among GGUF's kinds of pooling, where 1 is the mean and 2 the first token

/// Every token is of type 0.
VectorId read_token_type(Builder& model) {
  const int64_t types = std::max<int64_t>(model.rows_of("token_types.weight"), 1);
  model.state("/tokenizer.ggml.token_type_count", types);
  const std::vector<float> table = model.floats("token_types.weight", {types, model.hidden()});
  return model.network().weights.add(std::span(table).first(model.hidden()));
}

/// A reranker or another classifier of whole texts: scores = classifier(tanh(pooler(the first token's row))).
void read_classifier(Builder& model) {
  Network& network = model.network();
  if (model.has("cls.weight")) {  // llama.cpp's converter drops it
    const Linear pooler = model.linear({{"cls", model.hidden()}}, model.hidden());
    model.add({[=](Graph& g, const Tensor& x) {
      const Tensor y = g.activation(x.rows, x.cols);
      g.add(Matmul{.x = x, .w = g[pooler.weight], .y = y, .bias = g[pooler.bias]});
      g.add(Elementwise{.a = y, .y = x, .activation = Activation::tanh});
    }});
  }
  network.labels = std::max<int64_t>(model.rows_of("cls.output.weight"), 1);
  const Linear head = model.linear({{"cls.output", network.labels}}, model.hidden());
  network.head = head.weight;
  network.head_bias = head.bias;
  network.output = Output::score;
  network.pooling = Pooling{.kind = Pooling::Kind::first_token};
  model.state("pooling_type", kRank);
  model.state("classifier.output_labels", read_labels(model.checkpoint(), network.labels));
}

void describe(Builder& model) {
  const int64_t hidden = model.hidden();
  const int64_t width = model.count("feed_forward_length");
  const Activation activation = read_activation(model);
  AttentionConfig config{.heads = read_heads(model), .causal = false};
  model.state("attention.causal", false);

  model.add(learned_positions(model, read_token_type(model)));
  model.add(LayerNorm(model, "token_embd_norm").in_place());
  model.for_each_layer([&](int64_t) {
    const AttentionWeights weights{
        .qkv = model.linear({{"attn_q", hidden}, {"attn_k", hidden}, {"attn_v", hidden}}, hidden),
        .output = model.linear({{"attn_output", hidden}}, hidden)};
    model.add(residual(attention(model, config, weights)));
    config.cache = 0;  // no later step reads a layer's keys, so one cache serves all layers
    model.add(LayerNorm(model, "attn_output_norm").in_place());
    const Linear up = model.linear({{"ffn_up", width}}, hidden);
    const Linear down = model.linear({{"ffn_down", hidden}}, width);
    model.add(residual(plain_mlp(up, activation, down)));
    model.add(LayerNorm(model, "layer_output_norm").in_place());
  });
  const bool has_classifier = model.has("cls.output.weight") && (model.settings().is_gguf() || model.has("cls.weight"));
  if (has_classifier || model.settings().count("pooling_type") == kRank) return read_classifier(model);
  model.network().output = Output::embedding;
  model.network().pooling = read_pooling(model);
}

}  // namespace

std::vector<Family> bert_families() {
  // clang-format off
  return {{
      .gguf = "bert", .model_types = "bert", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 512},
          {"activation", "hidden_act", "gelu", kFixedInGguf, kActivations},
          {"attention.layer_norm_epsilon", "layer_norm_eps", 1e-12}, {"attention.causal", "", {}, 0, "0"},
          {"", "is_decoder", {}, 0, "false"}, {"", "position_embedding_type", {}, 0, "absolute"},
          {"pooling_type", "", 1, 0, "{1,2,4}"}, {"classifier.output_labels", ""},
          {"/bitmill.embedding.normalize", "", true}, {"/bitmill.embedding.dimensions", ""},
          {"/bitmill.embedding.prompt", ""}, {"/bitmill.embedding.lower_case", ""},
          {"/tokenizer.ggml.token_type_count", ""}},
      .tensors = {
          {"token_embd", "embeddings.word_embeddings"}, {"token_types", "embeddings.token_type_embeddings"},
          {"position_embd", "embeddings.position_embeddings"}, {"token_embd_norm", "embeddings.LayerNorm"},
          {"blk", "encoder.layer"}, {"cls", "pooler.dense"}, {"cls.output", "/classifier"},
          {"attn_q", "attention.self.query"}, {"attn_k", "attention.self.key"}, {"attn_v", "attention.self.value"},
          {"attn_output", "attention.output.dense"}, {"attn_output_norm", "attention.output.LayerNorm"},
          {"ffn_up", "intermediate.dense"}, {"ffn_down", "output.dense"}, {"layer_output_norm", "output.LayerNorm"}}}};
  // clang-format on
}

}  // namespace bitmill
