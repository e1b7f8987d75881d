// Phi-3, Phi-3.5 and Phi-4: Llama with Q, K and V in one matrix, gate and up in another, and LongRoPE.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

/// What divides each pair's frequency in a "short" or a "long" context: a list in config.json, and a tensor in GGUF.
std::vector<float> read_factors(Builder& model, const std::string& length, int64_t pairs) {
  const std::string key = "rope_scaling." + length + "_factor";
  const std::string tensor = "rope_factors_" + length + ".weight";
  const std::vector<double> listed = model.settings().numbers(key);
  std::vector<float> factors =
      model.settings().is_gguf() ? model.floats(tensor, {pairs}) : std::vector<float>(listed.begin(), listed.end());
  if (std::ssize(factors) != pairs ||
      !std::ranges::all_of(factors, [](float f) { return f > 0 && std::isfinite(f); })) {
    fail(ErrorKind::bad_file, "{}: {} must hold {} positive numbers, one for each pair that RoPE turns",
         model.checkpoint().path().string(), model.settings().is_gguf() ? tensor : key, pairs);
  }
  model.state(key, std::vector<double>(factors.begin(), factors.end()));
  model.inventory().gguf_tensors[tensor] = factors;
  return factors;
}

/// LongRoPE's factor on Q and K, which is the same for both lengths.
double read_magnitude(Builder& model, double original) {
  const Settings& settings = model.settings();
  const auto for_stretch = [&](double stretch) {
    return stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(std::max(original, 2.0))) : 1;
  };
  const double stretch = static_cast<double>(model.network().context) / original;
  const double magnitude =
      settings.is_gguf()
          ? settings.real("rope.scaling.attn_factor", 1)
          : settings.real("rope_scaling.attention_factor", for_stretch(settings.real("rope.scaling.factor", stretch)));
  model.state("rope.scaling.attn_factor", magnitude);
  if (std::abs(magnitude - for_stretch(stretch)) > 1e-6) model.state("rope_scaling.attention_factor", magnitude);
  return magnitude;
}

/// A sequence takes the long factors, from its first token on, if it outgrows the original context. Cached keys cannot
/// change, so the choice goes by the context: the original one with the short factors, unless more was asked for.
Rotary read_long_rope(Builder& model, int64_t head_dim) {
  Inventory::Rotary rotary = unscaled_rotary(model.settings(), head_dim);
  model.inventory().rotary = rotary;
  const int64_t pairs = std::ssize(rotary.frequencies);
  model.state("partial_rotary_factor", 2.0 * static_cast<double>(pairs) / static_cast<double>(head_dim));
  const int64_t original = model.count("rope.scaling.original_context_length");
  if (!is_among(model.settings().text("rope.scaling.type"), "{longrope,su,yarn}") &&
      !model.has("rope_factors_long.weight")) {
    return add_rotary(model, rotary);
  }
  model.state("rope_scaling.type", "longrope");
  rotary.magnitude = read_magnitude(model, static_cast<double>(original));
  const std::vector<float> short_factors = read_factors(model, "short", pairs);
  const std::vector<float> long_factors = read_factors(model, "long", pairs);
  const bool is_long = model.options().context > original;
  if (!is_long) model.network().context = std::min(model.network().context, original);
  for (int64_t i = 0; i < pairs; ++i) rotary.frequencies[i] /= (is_long ? long_factors : short_factors)[i];
  return add_rotary(model, rotary);
}

void describe(Builder& model) {
  const int64_t hidden = model.hidden();
  const Heads heads = read_heads(model);
  AttentionConfig config{
      .heads = heads, .rotary = read_long_rope(model, heads.dim), .window = read_window(model.settings(), true)};
  // Some configs say "no window" with one that is wider than the context.
  if (config.window >= std::max(model.network().context, model.options().context)) config.window = 0;
  if (heads.queries * heads.dim != hidden) model.cannot_write(kMlx, "mlx-lm's Phi-3 has no head_dim");

  model.for_each_layer([&](int64_t) {
    const AttentionWeights weights{
        .norm = model.norm("attn_norm", hidden),
        .qkv = model.linear({{"attn_qkv", (heads.queries + 2 * heads.kv) * heads.dim}}, hidden),
        .output = model.linear({{"attn_output", hidden}}, heads.queries * heads.dim)};
    model.add(residual(attention(model, config, weights)));
    const MlpConfig mlp = read_mlp_config(model);
    const WeightPart both = model.matrices("ffn_up", {2 * mlp.width, hidden})[0];
    model.add(residual(gated_mlp(model, mlp, both.rows(0, mlp.width), both.rows(mlp.width, mlp.width))));
  });
  read_head(model);
}

}  // namespace

std::vector<Family> phi3_families() {
  // clang-format off
  return {{
      .gguf = "phi3", .model_types = "phi3", .describe = describe,
      .settings = {
          {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-5}, {"attention.sliding_window", "sliding_window"},
          // "su" and "yarn" are older names for LongRoPE here.
          {"rope.scaling.type", "rope_scaling.{rope_type,type}", {}, 0, "{default,none,longrope,su,yarn}"},
          {"rope.scaling.original_context_length", "original_max_position_embeddings", 4096},
          {"", "rope_scaling.type"}, {"", "rope_scaling.attention_factor"},
          {"", "rope_scaling.short_factor"}, {"", "rope_scaling.long_factor"}},
      .tensors = {{"ffn_up", "mlp.gate_up_proj"}},
      .mlx = {"phi3", "Phi3ForCausalLM",
              "{activation,attention.sliding_window,rope_scaling.short_factor,rope_scaling.attention_factor}"}}};
  // clang-format on
}

}  // namespace bitmill
