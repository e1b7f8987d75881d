// Qwen3.5 and Qwen3-Next, its forerunner: Gated DeltaNet in most layers, gated attention in the rest, and either dense
// MLPs or experts with a shared one.
#include "base/error.h"
#include "models/families.h"

namespace bitmill {
namespace {

bool is_recurrent(const Settings& settings, int64_t layer) {
  if (const auto listed = settings.boolean({"attention.recurrent_layers", ""})) return *listed;
  const Name types{"", "layer_types"};
  const auto type = settings.string(types);
  if (!type) return (layer + 1) % settings.count({"full_attention_interval", "full_attention_interval"}, 4) != 0;
  if (*type != "linear_attention" && *type != "full_attention") {
    settings.refuse(types, fmt::format("holds '{}', which is not supported", *type), ErrorKind::unsupported);
  }
  return *type == "linear_attention";
}

MlpConfig read_mlp(Builder& model, const Name& width_key) {
  return {.norm = model.norm({"post_attention_norm", "post_attention_layernorm"}, model.hidden()),
          .width = model.settings().count(width_key),
          .activation = read_activation(model.settings(), "hidden_act", Activation::silu)};
}

Branch dense_mlp(Builder& model) {
  return gated_mlp(model, read_mlp(model, {"feed_forward_length", "intermediate_size"}));
}

Branch experts(Builder& model, bool renormalize) {
  const Settings& settings = model.settings();
  const Name shared_width{"expert_shared_feed_forward_length", "shared_expert_intermediate_size"};
  return expert_mlp(model, read_mlp(model, {"expert_feed_forward_length", "moe_intermediate_size"}),
                    {.experts = settings.count({"expert_count", "num_experts"}),
                     .renormalize = renormalize,
                     .shared_width = settings.count(shared_width)});
}

void describe(Builder& model, bool keys_tiled, const std::function<Branch(int64_t layer)>& feed_forward) {
  // Conversion to GGUF or MLX has added it.
  if (!model.settings().is_gguf() && !has_mlx_convolutions(model.checkpoint())) model.offset_norms(1);
  AttentionConfig config{.heads = read_heads(model, {.dim = 256}), .qk_norm = true, .gated = true};
  // The pairs are shared out among time, height and width, but text has the same position on all three.
  config.rotary = read_rotary(model, config.heads.dim, 1e4, RotaryLayers::all, 0.25);
  model.for_each_layer([&](int64_t layer) {
    model.add(
        residual(is_recurrent(model.settings(), layer) ? delta_net(model, keys_tiled) : attention(model, config)));
    model.add(residual(feed_forward(layer)));
  });
  read_head(model);
}

}  // namespace

// Conversion to GGUF reorders the value heads of Qwen3.5, but not those of Qwen3-Next.
void describe_qwen3_5(Builder& model) {
  describe(model, model.settings().is_gguf(), [&](int64_t) { return dense_mlp(model); });
}

void describe_qwen3_5_moe(Builder& model) {
  describe(model, model.settings().is_gguf(), [&](int64_t) { return experts(model, true); });
}

void describe_qwen3_next(Builder& model) {
  const Settings& settings = model.settings();
  const int64_t sparse_step = settings.count({"", "decoder_sparse_step"}, 1);
  describe(model, false, [&](int64_t layer) {
    const bool dense = settings.lists_layer("mlp_only_layers") || (layer + 1) % sparse_step != 0;
    return dense ? dense_mlp(model) : experts(model, settings.boolean({"", "norm_topk_prob"}).value_or(true));
  });
}

}  // namespace bitmill
