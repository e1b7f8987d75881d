#include "models/eagle_head.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr float kNever = -1e30F;  // the logit of a token that the head lacks
constexpr size_t kMostTaps = 8;
constexpr Names kOuterTensors = "{fc.weight,norm.weight,input_norm.weight,lm_head.weight,embed_tokens.weight,d2t,t2d}";

/// The layers whose inputs the head was trained on. Under `eagle_config` it names those whose outputs they are.
std::vector<int64_t> tapped_layers(const Checkpoint& checkpoint, int64_t layers) {
  for (const auto& [place, offset] : {std::pair{"/eagle_aux_hidden_state_layer_ids", 0},
                                      std::pair{"/eagle_config/eagle_aux_hidden_state_layer_ids", 1}}) {
    const Json::json_pointer pointer(place);
    if (!checkpoint.config().contains(pointer) || checkpoint.config().at(pointer).is_null()) continue;
    const Json& list = checkpoint.config().at(pointer);
    if (!list.is_array() || list.empty() || list.size() > kMostTaps ||
        !std::all_of(list.begin(), list.end(), [](const Json& entry) { return entry.is_number_unsigned(); })) {
      fail(ErrorKind::bad_file, "{}: eagle_aux_hidden_state_layer_ids must be a list of 1 to {} layers",
           checkpoint.path().string(), kMostTaps);
    }
    std::vector<int64_t> tapped;
    for (const Json& entry : list) tapped.push_back(std::min<uint64_t>(entry.get<uint64_t>(), INT32_MAX) + offset);
    return tapped;
  }
  return {2, layers / 2, layers - 3};
}

/// For each of the model's tokens, its row of the head's output matrix, or else `count`. As 32-bit words.
std::vector<float> read_token_rows(const Checkpoint& checkpoint, int64_t count, int64_t vocab) {
  const auto stored = std::ranges::find(checkpoint.tensors(), "d2t", &StoredTensor::name);
  if (stored == checkpoint.tensors().end() || stored->type != "I64" || stored->bytes != count * 8) {
    refuse_draft_head(checkpoint,
                      fmt::format("it has {} tokens and no d2t of as many I64, and the model has {}", count, vocab));
  }
  std::vector<int32_t> rows(vocab, static_cast<int32_t>(count));
  for (int32_t row = 0; row < count; ++row) {
    int64_t offset = 0;
    std::memcpy(&offset, stored->matrix.streams[0] + row * sizeof offset, sizeof offset);
    if (offset < -row || offset >= vocab - row) {
      refuse_draft_head(checkpoint, fmt::format("d2t puts its token {} outside the model's {}", row, vocab));
    }
    rows[row + offset] = row;
  }
  std::vector<float> words(vocab);
  std::ranges::transform(rows, words.begin(), [](int32_t row) { return std::bit_cast<float>(row); });
  return words;
}

class EagleHead final : public ChainHead {
 public:
  EagleHead(Builder& head, const Network& model, std::vector<size_t> blocks) {
    const Checkpoint& checkpoint = head.checkpoint();
    const int64_t hidden = head.hidden();
    taps = std::move(blocks);
    common_tokens = model.vocab;
    const auto flag = checkpoint.config().find("norm_before_residual");
    adds_normalised_ = flag != checkpoint.config().end() && flag->is_boolean() && flag->get<bool>();
    const int64_t width = std::ssize(taps) * hidden;
    if (head.has("input_norm.weight")) stream_norm_ = head.norm("input_norm", width);
    projection_ = head.linear({{"fc", hidden}}, width).weight;
    head.network().head_norm = head.norm("output_norm", hidden);
    output_ = head.linear({{"output", head.rows_of("output.weight")}}, hidden);
    if (output_.outputs > model.vocab) {
      refuse_draft_head(checkpoint,
                        fmt::format("it has {} tokens, and the model has {}", output_.outputs, model.vocab));
    }
    if (output_.outputs < model.vocab) {
      token_rows_ = head.network().weights.add(read_token_rows(checkpoint, output_.outputs, model.vocab));
      never_ = head.network().weights.add(std::vector{kNever});
    }
    head.in_head_layer([&] {
      token_norm = head.norm("attn_norm", hidden);
      feature_norm = head.norm("hidden_norm", hidden);
      AttentionConfig config{.heads = read_heads(head)};
      const auto [queries, kv, dim] = config.heads;
      config.rotary = read_rotary(head, dim);
      const Linear qkv =
          head.linear({{"attn_q", queries * dim}, {"attn_k", kv * dim}, {"attn_v", kv * dim}}, 2 * hidden);
      attention_ =
          attention(head, config, {.qkv = qkv, .output = head.linear({{"attn_output", hidden}}, queries * dim)});
      head.add(residual(gated_mlp(head, read_mlp_config(head))));
    });
    layer = std::move(head.network());
  }

  [[nodiscard]] Op features_of(const Network& /*model*/, const Tensor& stream, const Tensor& features) const override {
    const RmsScale norm{layer.weights[stream_norm_.weight], stream_norm_.eps};
    return Matmul{.x = stream, .w = layer.weights[projection_], .y = features, .norm = norm};
  }

 private:
  // The next guess takes the residual stream as it is, before the final norm.
  void emit_layer(Graph& graph, const Tensor& both, const Tensor& features) const override {
    const Tensor attended = graph.activation(features.rows, features.cols);
    graph.scoped([&] { attention_.emit(graph, both, {attended}); });
    const Tensor residual = adds_normalised_ ? both.col_range(features.cols, features.cols) : features;
    graph.add(Elementwise{.a = attended, .c = residual, .y = features});
    for (const Block& each : layer.blocks) graph.scoped([&] { each.emit(graph, features); });
  }

  [[nodiscard]] const WeightStore& output_weights(const Network& /*model*/, const Tensor& /*logits*/) const override {
    return layer.weights;
  }

  // Each logit moves to its token's place, where a draw gives it the same noise as the model's.
  void emit_logits(Graph& graph, const Network& /*model*/, const Tensor& features,
                   const Tensor& logits) const override {
    const Tensor own = token_rows_ ? graph.activation(logits.rows, logits.cols) : logits;
    graph.add(Matmul{.x = features,
                     .w = graph[output_.weight],
                     .y = own.col_range(0, output_.outputs),
                     .norm = graph[layer.head_norm],
                     .bias = graph[output_.bias]});
    if (!token_rows_) return;
    graph.add(Elementwise{.a = graph[never_], .y = own.col_range(output_.outputs, 1)});
    graph.add(GatherColumns{.x = own, .order = as_integers(graph[token_rows_]), .y = logits});
  }

  RmsWeight stream_norm_;  // optional
  WeightId projection_;
  Branch attention_;
  bool adds_normalised_ = false;  // the residual starts from the features after their norm
  Linear output_;
  VectorId token_rows_;  // absent if it has every token
  VectorId never_;
};

}  // namespace

bool is_eagle_head(const Checkpoint& checkpoint) {
  return checkpoint.contains("midlayer.hidden_norm.weight") || checkpoint.contains("layers.0.hidden_norm.weight");
}

std::shared_ptr<DraftHead> read_eagle_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                           const NetworkOptions& options) {
  for (const StoredTensor& stored : checkpoint.tensors()) {
    if (stored.name.starts_with("midlayer.") || stored.name.starts_with("layers.0.")) continue;
    if (is_among(stored.name, kOuterTensors)) continue;
    fail(ErrorKind::unsupported, "{}: the tensor {} has no place in an EAGLE-3 draft as bitmill knows it",
         checkpoint.path().string(), stored.name);
  }
  // A mix knows only whole models, so the head takes its main format.
  Builder head(checkpoint, {.quantization = {options.quantization.format}, .context = options.context},
               Builder::Reads::sizes);
  check_head_sizes(head, head.settings().count("vocab_size", model.vocab), model);
  const int64_t layers = Builder(models, {}, Builder::Reads::sizes).layers();
  return std::make_shared<EagleHead>(head, model,
                                     taps_of(checkpoint, tapped_layers(checkpoint, layers), model, layers));
}

}  // namespace bitmill
