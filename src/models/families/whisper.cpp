// Whisper: two convolutions and an encoder turn 30 s of sound into keys and values, and a decoder like GPT-2's attends
// to them as well as to its own text.
#include <cmath>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "models/layer_norm_blocks.h"

namespace bitmill {
namespace {

constexpr int64_t kShortest = 16;  // positions, of sound or of text

/// gelu(W [x(t - 1), x(t), x(t + 1)] + b): a matmul, once the three rows lie side by side.
class Convolution {
 public:
  Convolution(Builder& model, const std::string& name, int64_t inputs) {
    const Matrix stored = model.matrices(name, {model.hidden(), inputs, kTaps})[0].matrix;  // the others follow it
    if (!stored.format->is_dense()) {
      fail(ErrorKind::unsupported, "{}: the convolutions must be of floats", model.checkpoint().path().string());
    }
    // Files have an input's taps side by side, and the matmul wants a tap's inputs so.
    const int64_t size = stored.row_bytes(0) / kTaps;
    sorted_ = std::make_shared<std::vector<std::byte>>(model.hidden() * inputs * kTaps * size);
    std::byte* to = sorted_->data();
    for (int64_t output = 0; output < model.hidden(); ++output) {
      for (int64_t i = 0; i < kTaps * inputs; ++i, to += size) {
        std::memcpy(to, stored.streams[0] + ((output * inputs + i % inputs) * kTaps + i / inputs) * size, size);
      }
    }
    const Matrix matrix{stored.format, model.hidden(), kTaps * inputs, {sorted_->data()}};
    layer_ = {model.weights(name, {{{matrix, matrix.format}}}), model.bias({{name, model.hidden()}})};
  }

  /// `x` starts with the row before the first.
  void emit(Graph& g, const Tensor& x, int64_t step, const Destination& out) const {
    const Tensor taps = g.activation(out.y.rows, kTaps * x.cols);
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const Tensor rows{x.row_range(tap, 1).data, x.dtype, taps.rows, x.cols, step * x.stride};
      g.add(Elementwise{.a = rows, .y = taps.col_range(tap * x.cols, x.cols)});
    }
    g.add(Matmul{.x = taps,
                 .w = g[layer_.weight],
                 .y = out.y,
                 .bias = g[layer_.bias],
                 .activation = Activation::gelu_erf,
                 .accumulate = out.accumulate});
  }

 private:
  static constexpr int64_t kTaps = 3;

  std::shared_ptr<std::vector<std::byte>> sorted_;
  Linear layer_;
};

Block self_attention(Builder& model, const AttentionConfig& config) {
  const int64_t hidden = model.hidden();
  const AttentionWeights weights{
      .qkv = model.linear({{"attn_q", hidden}, {"attn_k", hidden}, {"attn_v", hidden}}, hidden),
      .output = model.linear({{"attn_output", hidden}}, hidden)};
  return LayerNorm(model, "attn_norm").before(attention(model, config, weights));
}

Block cross_attention(Builder& model, int64_t layer, int64_t head_dim) {
  const Linear query = model.linear({{"cross_attn_q", model.hidden()}}, model.hidden());
  const Linear output = model.linear({{"cross_attn_output", model.hidden()}}, model.hidden());
  const auto emit = [=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor q = g.activation(x.rows, x.cols);
    const Tensor attended = g.activation(x.rows, x.cols);
    g.add(Matmul{.x = x, .w = g[query.weight], .y = q, .bias = g[query.bias]});
    g.add(Attention{.q = q,
                    .y = attended,
                    .cache = g.step().source_caches[layer],
                    .batch = g.step().source_batch,
                    .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
                    .variant = {.causal = false}});
    g.add(
        Matmul{.x = attended, .w = g[output.weight], .y = out.y, .bias = g[output.bias], .accumulate = out.accumulate});
  };
  return LayerNorm(model, "cross_attn_norm").before({emit, Reach::reads_cache});
}

/// What the encoder's last rows leave for that layer's cross-attention.
Block store_source(Builder& model, int64_t layer) {
  const Linear both =
      model.linear({{"cross_attn_k", model.hidden()}, {"cross_attn_v", model.hidden()}}, model.hidden());
  return {[=](Graph& g, const Tensor& x) {
    const Tensor kv = g.activation(x.rows, both.outputs);
    g.add(Matmul{.x = x, .w = g[both.weight], .y = kv, .bias = g[both.bias]});
    g.add(Attention{.k = kv.col_range(0, x.cols),
                    .v = kv.col_range(x.cols, x.cols),
                    .cache = g.step().source_caches[layer],
                    .batch = g.step().batch});
  }};
}

Block mlp(Builder& model, std::string_view width_setting) {
  const int64_t width = model.count(width_setting);
  const Linear up = model.linear({{"ffn_up", width}}, model.hidden());
  const Linear down = model.linear({{"ffn_down", model.hidden()}}, width);
  return LayerNorm(model, "ffn_norm").before(plain_mlp(up, read_activation(model), down));
}

AudioEncoder read_encoder(Builder& model, const Heads& heads, const std::vector<Block>& stores) {
  const int64_t hidden = model.hidden();
  const int64_t bands = model.count("encoder.band_count");
  const int64_t positions = model.count("encoder.context_length");
  if (model.count("encoder.head_count", heads.queries) != heads.queries || heads.queries * heads.dim != hidden) {
    model.settings().refuse("encoder.head_count", "must be the same as the decoder's, and divide d_model",
                            ErrorKind::unsupported);
  }
  if (positions < kShortest) model.settings().refuse("encoder.context_length", "is too short for a window");
  if (model.network().context < kShortest)
    model.settings().refuse("context_length", "is too short for a window's text");
  const Convolution first(model, "encoder_conv1d_1", bands);
  const Convolution second(model, "encoder_conv1d_2", hidden);
  const WeightId table = model.linear({{"encoder_position_embd", positions}}, hidden).weight;
  const VectorId zeros = model.network().weights.add(std::vector<float>(hidden));
  std::vector<Block> blocks;
  model.for_each_layer_of("encoder_blk", model.count("encoder.block_count"), [&] {
    blocks.push_back(
        self_attention(model, {.heads = heads, .causal = false, .cache = 0}));  // in pages that `stores` fill last
    blocks.push_back(mlp(model, "encoder.feed_forward_length"));
  });
  blocks.push_back(LayerNorm(model, "encoder_output_norm").in_place());
  blocks.insert(blocks.end(), stores.begin(), stores.end());

  const auto emit = [=](Graph& g, const Tensor& frames) {
    const Tensor x = g.activation(positions, hidden);
    g.add(Embed{.table = g[table], .y = x});
    g.scoped([&] {
      const Tensor between = g.activation(1 + 2 * positions, hidden);
      g.add(Elementwise{.a = g[zeros], .y = between.row_range(0, 1)});
      first.emit(g, frames, 1, {between.row_range(1, 2 * positions)});
      second.emit(g, between, 2, {x, true});
    });
    for (const Block& block : blocks) g.scoped([&] { block.emit(g, x); });
  };
  return {bands, positions, emit};
}

void describe(Builder& model) {
  const Heads heads = read_heads(model);
  std::vector<Block> stores;
  model.add(learned_positions(model));
  model.for_each_layer([&](int64_t layer) {
    model.add(self_attention(model, {.heads = heads}));
    model.add(cross_attention(model, layer, heads.dim));
    stores.push_back(store_source(model, layer));
    model.add(mlp(model, "feed_forward_length"));
  });
  model.add(LayerNorm(model, "output_norm").in_place());
  model.read_output();
  model.network().audio = read_encoder(model, heads, stores);
  model.network().output = Output::speech;
}

}  // namespace

std::vector<Family> whisper_families() {
  // clang-format off
  return {{
      .gguf = "whisper", .model_types = "whisper", .describe = describe,
      .settings = {
          {"block_count", "decoder_layers"}, {"context_length", "max_target_positions", 448},
          {"embedding_length", "d_model"}, {"feed_forward_length", "decoder_ffn_dim"},
          {"attention.head_count", "decoder_attention_heads"}, {"attention.head_count_kv", ""},
          {"attention.key_length", ""}, {"attention.layer_norm_epsilon", "", 1e-5},
          {"activation", "activation_function", "gelu", kFixedInGguf, kActivations},
          {"", "scale_embedding", {}, 0, "false"},
          {"encoder.block_count", "encoder_layers"}, {"encoder.context_length", "max_source_positions", 1500},
          {"encoder.feed_forward_length", "encoder_ffn_dim"}, {"encoder.head_count", "encoder_attention_heads"},
          {"encoder.band_count", "num_mel_bins", 80}},
      .tensors = {
          {"token_embd", "decoder.embed_tokens"}, {"position_embd", "decoder.embed_positions"},
          {"blk", "decoder.layers"}, {"output_norm", "decoder.layer_norm"}, {"output", "/proj_out"},
          {"encoder_conv1d_1", "encoder.conv1"}, {"encoder_conv1d_2", "encoder.conv2"},
          {"encoder_position_embd", "encoder.embed_positions"}, {"encoder_blk", "encoder.layers"},
          {"encoder_output_norm", "encoder.layer_norm"},
          {"attn_norm", "self_attn_layer_norm"}, {"attn_output", "self_attn.out_proj"},
          {"cross_attn_norm", "encoder_attn_layer_norm"}, {"cross_attn_output", "encoder_attn.out_proj"},
          {"cross_attn_q", "encoder_attn.q_proj"}, {"cross_attn_k", "encoder_attn.k_proj"},
          {"cross_attn_v", "encoder_attn.v_proj"},
          {"ffn_norm", "final_layer_norm"}, {"ffn_up", "fc1"}, {"ffn_down", "fc2"}}}};
  // clang-format on
}

}  // namespace bitmill
