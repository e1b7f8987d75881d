// Qwen2 (Llama with biases on Q, K and V), Qwen3 (a norm on each head of Q and K instead), and Qwen3 with experts.
// Qwen3-VL is Qwen3 with three axes of rotation, and more of each image in its first layers.
// Qwen3-Embedding is Qwen3 with a pooling in place of its head.
#include <algorithm>

#include "models/blocks.h"

namespace bitmill {
namespace {

Branch experts(Builder& model) {
  // A config that is silent means off; GGUF and Qwen3-VL always mean on.
  const Settings& settings = model.settings();
  const bool renormalize = settings.is_gguf() || settings.family().gguf == "qwen3vlmoe" ||
                           (settings.has("norm_topk_prob") && settings.flag("norm_topk_prob"));
  if (model.is_rewritten(Change::transposed, "ffn_down_exps")) {
    model.cannot_write(kGguf, "its experts are stored as [inputs, outputs]; --quantize runs it in any format");
  }
  model.state("norm_topk_prob", renormalize);
  return expert_mlp(model, read_mlp_config(model, "ffn_norm", "expert_feed_forward_length"), {renormalize});
}

/// Qwen3-VL was published with stacks of [inputs, outputs], and other programs save [outputs, inputs] as MLX does. Like
/// transformers, go by the shapes.
bool has_outputs_first(const Checkpoint& checkpoint) {
  constexpr std::string_view kFused = "gate_up_proj";
  return std::ranges::none_of(checkpoint.tensors(), [&](const StoredTensor& fused) {
    if (!fused.name.ends_with(kFused) || fused.shape.size() != 3) return false;
    const std::string down = fused.name.substr(0, fused.name.size() - kFused.size()).append("down_proj");
    if (!checkpoint.contains(down)) return false;
    return checkpoint.tensor(down).shape != std::vector{fused.shape[0], fused.shape[2], fused.shape[1] / 2};
  });
}

/// DeepStack: an image's rows bring a vector for each of the first layers, which is added after it.
Block add_later_input(int64_t index) {
  const auto emit = [index](Graph& g, const Tensor& x) {
    for (const StepSpan& span : g.step().spans) {
      const Tensor rows = x.row_range(span.first_row, span.inputs.rows);
      g.add(Elementwise{.a = rows, .c = span.inputs.col_range((1 + index) * x.cols, x.cols), .y = rows});
    }
  };
  return {emit, Reach::reads_cache};  // it needs all of a step's rows
}

void read_image_inputs(Builder& model, Rotary& rotary) {
  constexpr int64_t kMostLaterInputs = 16;
  const Settings& settings = model.settings();
  const char* indexes = "vision_config.deepstack_visual_indexes";
  const int64_t count =
      settings.has(indexes) ? std::ssize(settings.numbers(indexes)) : settings.count_or_zero("n_deepstack_layers");
  if (count > kMostLaterInputs)
    settings.refuse(settings.is_gguf() ? "n_deepstack_layers" : indexes, "has too many layers");
  model.network().later_inputs = count;
  model.state("n_deepstack_layers", count);
  read_rotary_sections(model, rotary, {24, 20, 20});
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const bool has_experts = settings.family().gguf.ends_with("moe");
  const int64_t first_sliding = has_experts ? 0 : settings.count_or_zero("max_window_layers");
  AttentionConfig config{.heads = read_heads(model), .qk_norm = settings.family().gguf != "qwen2"};
  config.rotary = read_rotary(model, config.heads.dim);
  if (settings.family().gguf.starts_with("qwen3vl")) read_image_inputs(model, config.rotary);
  const bool embeds = settings.family().gguf == "qwen3" && has_pooling(model);
  model.for_each_layer([&](int64_t layer) {
    config.window = settings.flag("use_sliding_window") ? read_window(settings, layer >= first_sliding) : 0;
    model.add(residual(attention(model, config)));
    if (embeds) config.cache = 0;  // no later step reads a layer's keys, so one cache serves all layers
    const bool dense = !has_experts || is_dense_layer(model, layer);
    model.add(residual(dense ? gated_mlp(model, read_mlp_config(model)) : experts(model)));
    if (layer < model.network().later_inputs) model.add(add_later_input(layer));
  });
  embeds ? read_pooled_head(model) : read_head(model);
}

}  // namespace

std::vector<Family> qwen_families() {
  const std::vector<Setting> settings = {
      {"", "use_sliding_window"}, {"", "max_window_layers", 28}, {"pooling_type", ""}};
  const auto family = [&](const char* gguf, const char* type, const char* python_class, Names ignored) {
    return Family{gguf, type, describe, settings, {}, {}, {type, python_class, ignored}};
  };
  const auto with_images = [&](const char* gguf, Names types) {
    Family seeing{gguf, types, describe, settings};
    seeing.settings.insert(seeing.settings.end(), {{"rope.dimension_sections", ""},
                                                   {"", "rope_scaling.mrope_section"},
                                                   {"n_deepstack_layers", "", 3},
                                                   {"", "vision_config.deepstack_visual_indexes"},
                                                   {"rope.freq_base", "rope_theta", 5e5, kAmongRope}});
    return seeing;
  };
  Family seeing_experts = with_images("qwen3vlmoe", "qwen3_vl_moe{,_text}");
  seeing_experts.rewrites = {{kHf, Change::transposed, "ffn_{gate_up,down}_exps"}};
  seeing_experts.converted_by_mlx = has_outputs_first;
  return {with_images("qwen3vl", "qwen3_vl{,_text}"), seeing_experts,
          family("qwen2", "qwen2", "Qwen2ForCausalLM", "{activation,attention.sliding_window}"),
          with_pooling(family("qwen3", "qwen3", "Qwen3ForCausalLM", "{activation,attention.sliding_window}")),
          family("qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM", "{activation,attention.sliding_window,rope_scaling}")};
}

}  // namespace bitmill
