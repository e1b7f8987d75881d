// SmolLM3: Llama in which every fourth layer has no RoPE.
#include "models/blocks.h"

namespace bitmill {
namespace {

/// Despite its name, `no_rope_layers` holds 1 for a layer with RoPE.
bool has_rope(Builder& model, int64_t layer) {
  constexpr const char* kPattern = "attention.rope_pattern";
  const Settings& settings = model.settings();
  const bool turns =
      settings.has(kPattern) ? settings.flag(kPattern) : (layer + 1) % settings.count("no_rope_layer_interval") != 0;
  if (turns != ((layer + 1) % 4 != 0)) model.cannot_write(kGguf, "llama.cpp would ignore its no_rope_layers");
  return turns;
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const Heads heads = read_heads(model);
  const Rotary rotary = read_rotary(model, heads.dim);
  model.for_each_layer([&](int64_t layer) {
    const bool turns = has_rope(model, layer);
    const int64_t window = settings.flag("use_sliding_window") ? read_window(settings, !turns) : 0;
    model.add(residual(attention(model, {.heads = heads, .rotary = turns ? rotary : Rotary(), .window = window})));
    model.add(residual(gated_mlp(model, read_mlp_config(model))));
  });
  read_head(model);
}

}  // namespace

std::vector<Family> smollm3_families() {
  // clang-format off
  return {{
      .gguf = "smollm3", .model_types = "smollm3", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 32768}, {"rope.freq_base", "rope_theta", 2e6, kAmongRope},
          {"attention.rope_pattern", "no_rope_layers"}, {"", "no_rope_layer_interval", 4}, {"", "use_sliding_window"}},
      .rewrites = {{kGguf, Change::paired_rows, "attn_{q,k}"}},
      .mlx = {"smollm3", "SmolLM3ForCausalLM"}}};
  // clang-format on
}

}  // namespace bitmill
