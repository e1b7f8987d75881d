// Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow with their position beyond the original context.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr int64_t kMostPositions = 1 << 22;

/// At position p, 1 + beta * log(1 + floor(p / original context)), as the layers' input.
/// Returns false if it is 1 throughout the context.
bool read_query_gain(Builder& model) {
  const Settings& settings = model.settings();
  const double beta =
      settings.number_or_zero(settings.is_gguf() ? "attention.temperature_scale" : "rope_scaling.llama_4_scaling_beta");
  if (beta == 0) return false;
  model.state("attention.temperature_scale", beta);
  if (model.inventory().rotary->kind != "yarn") model.cannot_write(kGguf, "it has llama_4_scaling_beta without YaRN");
  const int64_t original = settings.count("rope.scaling.original_context_length");
  Network& network = model.network();
  network.context = std::min(network.context, kMostPositions);
  const int64_t context = model.options().context > 0 ? model.options().context : network.context;
  if (context > kMostPositions && context != kLongestContext) {
    fail(ErrorKind::invalid_argument, "a context of {} tokens is not possible: the most is {}", context,
         kMostPositions);
  }
  if (context <= original || context == kLongestContext) return false;

  std::vector<float> gains(context);
  for (int64_t first = 0, stretch = 0; first < std::ssize(gains); first += original, ++stretch) {
    std::fill_n(&gains[first], std::min(original, std::ssize(gains) - first),
                static_cast<float>(1 + beta * std::log1p(stretch)));
  }
  network.layer_inputs = [table = network.weights.add(gains)](Graph& g, const Tensor& x) {
    const Tensor gain = g.activation(x.rows, 1);
    g.add(GatherRows{.x = in_rows_of(g[table], 1), .ids = g.step().batch.positions, .y = gain});
    return gain;
  };
  return true;
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  if (!settings.is_gguf()) settings.require("rope_parameters");
  AttentionConfig config{.heads = read_heads(model),
                         .window = settings.is_gguf() ? 0 : settings.count_or_zero("attention.sliding_window")};
  config.rotary = read_rotary(model, config.heads.dim);
  config.query_gain = read_query_gain(model);
  model.for_each_layer([&](int64_t) {
    model.add(residual(attention(model, config)));
    model.add(residual(gated_mlp(model, read_mlp_config(model))));
  });
  read_head(model);
}

}  // namespace

std::vector<Family> ministral3_families() {
  // clang-format off
  return {{
      .gguf = "mistral3", .model_types = "ministral3", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 262144},
          {"attention.head_count_kv", "num_key_value_heads", 8}, {"attention.key_length", "head_dim", 128},
          {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-5}, {"", "rope_parameters"},
          {"attention.temperature_scale", ""}, {"", "rope_scaling.llama_4_scaling_beta"}},
      .rewrites = {{kGguf, Change::paired_rows, "attn_{q,k}"}},
      .mlx = {.model_type = "ministral3", .python_class = "Ministral3ForCausalLM",
              .ignores = "{activation,attention.sliding_window}", .from_gguf = false, .reads_rope_parameters = true},
      .wrapper = "mistral3", .rope_tensor = RopeTensor::if_no_key_fits}};
  // clang-format on
}

}  // namespace bitmill
