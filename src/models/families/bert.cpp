// BERT: an encoder with learned positions, and LayerNorm after attention and after a plain MLP. RoBERTa and XLM-R count
// positions from after the padding token's id. So does MPNet, which has no types of token, and biases attention
// instead.
#include <algorithm>
#include <cmath>

#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

constexpr int64_t kRank = 4;  // among GGUF's kinds of pooling

/// GGUF files have the table without the rows before the first position.
void skip_padding_positions(Builder& model) {
  const int64_t skipped = model.settings().count_or_zero("pad_token_id") + 1;
  int64_t& context = model.network().context;
  if (skipped >= context) model.settings().refuse("pad_token_id", "leaves no position for a token");
  context -= skipped;
  model.split("padded_positions", {{"padding", skipped}, {"position_embd", context}}, model.hidden());
}

/// x += token_types[0], or [1] in the second text of a pair.
Block token_types(Builder& model) {
  const int64_t types = std::max<int64_t>(model.rows_of("token_types.weight"), 1);
  model.state("/tokenizer.ggml.token_type_count", types);
  const VectorId table = model.network().weights.add(model.floats("token_types.weight", {types, model.hidden()}));
  return {[=](Graph& g, const Tensor& x) {
    const Tensor all = in_rows_of(g[table], x.cols);
    const bool mixed = g.step().token_types && types > 1;
    const Tensor rows = mixed ? g.activation(x.rows, x.cols) : all.row_range(0, 1);
    if (mixed) g.add(GatherRows{.x = all, .ids = g.step().token_types, .y = rows});
    g.add(Elementwise{.a = x, .c = rows, .y = x});
  }};
}

/// As in T5, each direction has 16 buckets: one for each distance below 8, and then two for each doubling up to 128.
VectorId read_relative_bias(Builder& model, int64_t heads) {
  constexpr int64_t kBuckets = 16;
  constexpr int64_t kExact = 8;
  constexpr int64_t kReach = 128;
  const std::vector<float> table = model.floats("attn_rel_b.weight", {2 * kBuckets, heads});
  std::vector<float> by_distance;
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t ahead = -kReach; ahead <= kReach; ++ahead) {
      const int64_t far = std::abs(ahead);
      const int64_t bucket =
          far < kExact ? far : kExact + std::ilogb(static_cast<double>(far * far) / (kExact * kExact));
      by_distance.push_back(table[(std::min(bucket, kBuckets - 1) + (ahead > 0 ? kBuckets : 0)) * heads + head]);
    }
  }
  return model.network().weights.add(by_distance);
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
  network.pooling = Pooling{.kind = Pooling::Kind::first_token, .longest = read_longest_text(model)};
  model.state("pooling_type", kRank);
  model.state("classifier.output_labels", read_labels(model.checkpoint(), network.labels));
}

void describe(Builder& model) {
  const int64_t hidden = model.hidden();
  const int64_t width = model.count("feed_forward_length");
  const Activation activation = read_activation(model);
  const bool is_mpnet = model.settings().family().gguf == "mpnet";
  AttentionConfig config{.heads = read_heads(model), .causal = false};
  if (is_mpnet) config.relative_bias = read_relative_bias(model, config.heads.queries);
  model.state("attention.causal", false);

  if (model.has("padded_positions.weight")) skip_padding_positions(model);
  model.add(learned_positions(model));
  if (!is_mpnet) model.add(token_types(model));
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
  read_pooling(model);
}

}  // namespace

std::vector<Family> bert_families() {
  // clang-format off
  const Family bert = with_pooling({
      .gguf = "bert", .model_types = "bert", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 512}, {"", "pad_token_id", 1},
          {"activation", "hidden_act", "gelu", kFixedInGguf, kActivations},
          {"attention.layer_norm_epsilon", "layer_norm_eps", 1e-12}, {"attention.causal", "", {}, 0, "0"},
          {"", "is_decoder", {}, 0, "false"}, {"", "position_embedding_type", {}, 0, "absolute"},
          {"pooling_type", "", 1, 0, "{1,2,3,4}"}, {"classifier.output_labels", ""},
          {"/tokenizer.ggml.token_type_count", ""}},
      .tensors = {
          {"token_embd", "embeddings.word_embeddings"}, {"token_types", "embeddings.token_type_embeddings"},
          {"position_embd", "embeddings.position_embeddings"}, {"token_embd_norm", "embeddings.LayerNorm"},
          {"blk", "encoder.layer"}, {"cls", "pooler.dense"}, {"cls.output", "/classifier"},
          {"attn_q", "attention.self.query"}, {"attn_k", "attention.self.key"}, {"attn_v", "attention.self.value"},
          {"attn_output", "attention.output.dense"}, {"attn_output_norm", "attention.output.LayerNorm"},
          {"ffn_up", "intermediate.dense"}, {"ffn_down", "output.dense"}, {"layer_output_norm", "output.LayerNorm"}}});

  Family roberta = bert;  // later rows replace earlier ones
  roberta.model_types = "{roberta,xlm-roberta,camembert}";
  roberta.tensors.insert(roberta.tensors.end(), {
      {"padded_positions", "embeddings.position_embeddings"},
      {"cls", "/classifier.dense"}, {"cls.output", "/classifier.out_proj"}});

  Family mpnet = roberta;
  mpnet.gguf = mpnet.model_types = "mpnet";
  mpnet.settings.push_back({"", "relative_attention_num_buckets", {}, 0, "32"});
  mpnet.tensors.insert(mpnet.tensors.end(), {
      {"attn_rel_b", "encoder.relative_attention_bias"},
      {"attn_q", "attention.attn.q"}, {"attn_k", "attention.attn.k"}, {"attn_v", "attention.attn.v"},
      {"attn_output", "attention.attn.o"}, {"attn_output_norm", "attention.LayerNorm"}});
  // clang-format on
  return {bert, roberta, mpnet};
}

}  // namespace bitmill
