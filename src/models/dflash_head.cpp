#include "models/dflash_head.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr Names kDflashOuterTensors = "{fc,hidden_norm,norm,enc.output_norm,output_norm}.weight";
constexpr size_t kMostDflashTaps = 64;

/// The layers whose inputs it reads. A folder names those whose outputs they are.
std::vector<int64_t> target_layers(const Settings& settings) {
  const std::vector<double> listed = settings.numbers("target_layers");
  const auto is_layer = [](double layer) { return layer >= 0 && layer < INT32_MAX && layer == std::floor(layer); };
  if (listed.empty() || listed.size() > kMostDflashTaps || !std::ranges::all_of(listed, is_layer)) {
    settings.refuse("target_layers", fmt::format("must be a list of 1 to {} layers", kMostDflashTaps));
  }
  std::vector<int64_t> layers;
  for (const double layer : listed) layers.push_back(static_cast<int64_t>(layer) + (settings.is_gguf() ? 0 : 1));
  return layers;
}

// Unless the file says otherwise, a block sees all of itself, but for the layers that a folder calls sliding.
AttentionConfig of_layer(AttentionConfig config, const Settings& settings) {
  const bool is_sliding = settings.text("layer_types") == "sliding_attention";
  if (is_sliding || settings.flag("attention.sliding_window_pattern")) {
    config.window = settings.count("attention.sliding_window");
  }
  config.causal = settings.has("attention.causal") ? settings.flag("attention.causal") : is_sliding;
  return config;
}

// Later kinds of DFlash add to its tensors, and would guess badly without those. Each layer checks its own.
void refuse_other_tensors(const Builder& head) {
  const std::string stack = head.stored_name("blk") + ".";
  for (const StoredTensor& stored : head.checkpoint().tensors()) {
    const std::string& name = stored.name;
    int64_t layer = INT64_MAX;
    if (name.starts_with(stack)) std::from_chars(name.data() + stack.size(), name.data() + name.size(), layer);
    if (layer < head.layers() || is_among(name, kDflashOuterTensors)) continue;
    fail(ErrorKind::unsupported, "{}: the tensor {} has no place in a DFlash draft as bitmill knows it",
         head.checkpoint().path().string(), name);
  }
}

class DflashHead final : public DraftHead {
 public:
  DflashHead(Builder& head, const Network& model, std::vector<size_t> blocks) {
    const Settings& settings = head.settings();
    const int64_t hidden = head.hidden();
    taps = std::move(blocks);
    block = settings.count("block_size");
    if (block < 2) settings.refuse("block_size", "is 1, which leaves no place for a guess");
    constexpr std::string_view kMask = "/tokenizer.ggml.mask_token_id";
    if (!settings.has(kMask)) settings.refuse(kMask, "is missing");
    mask_token = static_cast<int32_t>(settings.count_or_zero(kMask));
    if (mask_token >= model.vocab) {
      refuse_draft_head(head.checkpoint(),
                        fmt::format("its mask token is {}, and the model has {} tokens", mask_token, model.vocab));
    }
    embedding_scale_ = static_cast<float>(settings.real("embedding_scale", model.embedding_scale));
    projection_ = head.linear({{"fc", hidden}}, std::ssize(taps) * hidden).weight;
    feature_norm_ = head.norm("enc.output_norm", hidden);
    head.network().head_norm = head.norm("output_norm", hidden);

    AttentionConfig common{.heads = read_heads(head), .qk_norm = true};
    common.rotary = rotary_ = read_rotary(head, common.heads.dim);
    const int64_t kv_width = common.heads.kv * common.heads.dim;
    head.for_each_layer([&](int64_t /*layer*/) {
      const AttentionConfig config = of_layer(common, settings);
      const AttentionWeights weights = read_attention(head, config);
      head.add(residual(attention(head, config, weights)));
      head.add(residual(gated_mlp(head, read_mlp_config(head))));
      // Every row of the model needs these, and only a block needs queries, so K and V are there a second time.
      contexts_.push_back({head.linear({{"attn_k", kv_width}, {"attn_v", kv_width}}, hidden), weights.k_norm});
    });
    layer = std::move(head.network());
    for (CacheShape& cache : layer.caches) cache.window = 0;  // window pages are sized for the model's own window
    share_output(model);
  }

  [[nodiscard]] Op features_of(const Network& /*model*/, const Tensor& stream, const Tensor& features) const override {
    return Matmul{.x = stream, .w = layer.weights[projection_], .y = features};
  }

 private:
  /// What a layer makes of the features.
  struct Context {
    Linear keys_and_values;
    RmsWeight k_norm;
  };

  [[nodiscard]] std::vector<Op> layer_ops(Graph& graph, const Network& model, Pass pass,
                                          const Tensor& features) const override {
    pass == Pass::write ? emit_contexts(graph, features) : emit_block(graph, model, features);
    return graph.take_ops();
  }

  void emit_contexts(Graph& g, const Tensor& features) const {
    const int64_t width = contexts_[0].keys_and_values.outputs / 2;
    const Tensor both = g.activation(features.rows, 2 * width);
    for (size_t i = 0; i < contexts_.size(); ++i) {
      const auto& [linear, k_norm] = contexts_[i];
      g.add(Matmul{.x = features, .w = g[linear.weight], .y = both, .norm = g[feature_norm_], .bias = g[linear.bias]});
      g.add(Attention{.k = both.col_range(0, width),
                      .v = both.col_range(width, width),
                      .cache = g.step().caches[i],
                      .batch = g.step().batch,
                      .k_norm = g[k_norm],
                      .rotation = {g[rotary_.frequencies], rotary_.adjacent, rotary_.magnitude}});
    }
  }

  // The block's own keys and values stand in the slots of the step's rows, until the features of those replace them.
  void emit_block(Graph& g, const Network& model, const Tensor& result) const {
    const Step& step = g.step();
    const Tensor x = g.activation(step.ids.cols, model.hidden);
    g.add(Embed{model.weights[model.embedding], step.ids, x, embedding_scale_, step.earlier});
    for (const Block& each : layer.blocks) g.scoped([&] { each.emit(g, x); });
    g.add(GatherRows{.x = x, .ids = step.logit_rows, .y = result});
    g.add(Norm{.x = result, .y = result, .weight = g[layer.head_norm.weight], .eps = layer.head_norm.eps});
  }

  float embedding_scale_ = 1;
  WeightId projection_;
  RmsWeight feature_norm_;
  Rotary rotary_;
  std::vector<Context> contexts_;
};

}  // namespace

bool is_dflash_head(const Checkpoint& checkpoint) {
  return checkpoint.contains("fc.weight") &&
         (checkpoint.contains("hidden_norm.weight") || checkpoint.contains("enc.output_norm.weight"));
}

std::shared_ptr<DraftHead> read_dflash_head(const Checkpoint& checkpoint, const Network& model,
                                            const Checkpoint& models, const NetworkOptions& options) {
  Builder head(checkpoint, {.quantization = {options.quantization.format}, .context = options.context},
               Builder::Reads::sizes);
  const Settings& settings = head.settings();
  if (settings.family().gguf != "dflash") {
    fail(ErrorKind::unsupported, "{} has the tensors of a DFlash draft, but {}", checkpoint.path().string(),
         settings.is_gguf() ? "its architecture is not dflash" : "its config is not a qwen3 with a dflash_config");
  }
  refuse_other_tensors(head);
  const int64_t tokens = settings.length("/tokenizer.ggml.tokens");
  check_head_sizes(head, settings.count("vocab_size", tokens > 0 ? tokens : model.vocab), model);
  const int64_t layers = Builder(models, {}, Builder::Reads::sizes).layers();
  if (const int64_t wanted = settings.count("num_target_layers", layers); wanted != layers) {
    refuse_draft_head(checkpoint, fmt::format("it is for {} layers, and the model has {}", wanted, layers));
  }
  return std::make_shared<DflashHead>(head, model, taps_of(checkpoint, target_layers(settings), model, layers));
}

}  // namespace bitmill
