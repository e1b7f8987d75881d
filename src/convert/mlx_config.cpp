// config.json for mlx-lm. It starts from the source's, if there is one, and then states outright whatever the family
// read: mlx-lm has defaults of its own, and does not know where transformers 5 moved some settings.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/error.h"
#include "convert/outputs.h"

namespace bitmill::convert {
namespace {

/// Undoes the rounding to float of a number that was written with few digits.
double tidy(double value, int digits = 7) { return std::stod(fmt::format("{:.{}g}", value, digits)); }

/// Of the text model alone.
Json flattened(const Json& source) {
  Json config = source;
  for (const auto& entry : source.value("text_config", Json::object()).get<Json::object_t>()) {
    if (!entry.second.is_null() && !(entry.first == "eos_token_id" && source.contains(entry.first)))
      config[entry.first] = entry.second;
  }
  // The last two name Python files, which are not copied.
  for (const char* key : {"text_config", "vision_config", "audio_config", "per_layer_config", "_name_or_path",
                          "auto_map", "model_file"}) {
    config.erase(key);
  }
  return config;
}

/// GGUF keeps Llama 3's scaling only as its result. Where it blends, the share of a frequency that is kept is linear in
/// the turns that its pair makes over the original context, and that line gives the settings back.
Json llama3_scaling(const Source& source, const Inventory::Rotary& rotary) {
  constexpr int kContext = 8192;  // only its ratio to the two bounds matters
  const std::vector<float> divisors = divisors_of(rotary);
  const double factor = tidy(divisors.back());
  const auto turns = [&](size_t i) { return kContext * rotary.frequencies[i] * divisors[i] / (2 * std::numbers::pi); };
  const auto kept = [&](size_t i) { return (factor / divisors[i] - 1) / (factor - 1); };
  std::vector<size_t> blended;
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (kept(i) > 1e-4 && kept(i) < 1 - 1e-4) blended.push_back(i);
  }
  double low = 1, high = 4;
  if (blended.size() > 1) {
    const double span = (turns(blended[0]) - turns(blended.back())) / (kept(blended[0]) - kept(blended.back()));
    low = tidy(turns(blended.back()) - span * kept(blended.back()), 5);
    high = tidy(low + span, 5);
  }
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (std::abs(std::clamp((turns(i) - low) / (high - low), 0.0, 1.0) - kept(i)) < 1e-4) continue;
    source.refuse("its rope_freqs tensor follows no kind of RoPE scaling that config.json can name");
  }
  return {{"rope_type", "llama3"},
          {"factor", factor},
          {"low_freq_factor", low},
          {"high_freq_factor", high},
          {"original_max_position_embeddings", kContext}};
}

Json scaling_of_gguf(const Source& source, const Inventory::Rotary& rotary) {
  const Settings& settings = source.settings;
  if (rotary.kind == "yarn" && !source.model.has("rope_freqs.weight")) {
    Json scaling = {{"rope_type", "yarn"},
                    {"factor", tidy(settings.real("rope.scaling.factor"))},
                    {"original_max_position_embeddings",
                     settings.count("rope.scaling.original_context_length", settings.count("context_length"))},
                    {"beta_fast", settings.real("rope.scaling.yarn_beta_fast")},
                    {"beta_slow", settings.real("rope.scaling.yarn_beta_slow")}};
    if (!settings.flag("rope.scaling.yarn_truncate")) scaling["truncate"] = false;
    if (settings.has("rope.scaling.attn_factor") || settings.has("rope.scaling.yarn_attn_factor"))
      scaling["attention_factor"] = tidy(rotary.magnitude);
    return scaling;
  }
  if (rotary.magnitude != 1) source.refuse("config.json cannot name its RoPE scaling");
  const std::vector<float> divisors = divisors_of(rotary);
  const double factor = tidy(divisors[0], 6);
  if (!std::ranges::all_of(divisors, [&](float d) { return tidy(d, 6) == factor; }))
    return llama3_scaling(source, rotary);
  return factor == 1 ? Json() : Json{{"rope_type", "linear"}, {"factor", factor}};
}

Json::json_pointer pointer_to(std::string key) {
  std::ranges::replace(key, '.', '/');
  return Json::json_pointer("/" + key.substr(0, key.find_last_not_of('/') + 1));
}

/// The folder says such a setting, and bitmill follows it, so it is no reason to refuse.
void note_ignored(const Source& source, std::string_view setting) {
  source.job.note(fmt::format("mlx-lm ignores this model's {}, and will compute other logits", setting));
}

/// In the older form, at the top level.
void state_rotary(const Source& source, Json& config) {
  if (const auto& sliding = source.inventory.sliding_rotary) {
    if (!sliding->kind.empty()) source.refuse("mlx-lm scales no RoPE of a sliding layer");
    config["rope_local_base_freq"] = sliding->base;
  }
  if (const auto& rotary = source.inventory.rotary) {
    Json scaling;
    if (source.settings.is_gguf()) {
      scaling = scaling_of_gguf(source, *rotary);
    } else if (!rotary->kind.empty()) {
      scaling = config.at(pointer_to(source.settings.rope_section()));
      scaling.erase("rope_theta");
    }
    if (2 * std::ssize(rotary->frequencies) != rotary->head_dim &&
        !source.inventory.settings.contains("partial_rotary_factor")) {
      source.refuse("mlx-lm rotates whole heads, and this model only a part of each");
    }
    if (!scaling.is_null() && is_among("rope_scaling", source.family.mlx.ignores)) note_ignored(source, "rope_scaling");
    config["rope_scaling"] = scaling;
    config["rope_theta"] = rotary->base;
  }
  config.erase("rope_parameters");
}

void state_settings(const Source& source, Json& config) {
  const auto to_json = [&]<class T>(const T& held) -> Json {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return nullptr;
    } else if constexpr (std::is_same_v<T, double>) {
      return held == static_cast<float>(held) ? tidy(held) : held;
    } else {
      return held;
    }
  };
  for (const Setting& row : source.family.settings) {
    const std::optional<SettingValue> value = row.hf.empty() ? std::nullopt : source.stated(row);
    if (!value) continue;
    if (is_among(row.name(), source.family.mlx.ignores)) {
      if (*value == row.fallback) continue;
      const bool idle = row.name() == "attention.sliding_window" && source.network.window() >= source.network.context;
      if (!idle) note_ignored(source, setting_text(row, *value));
    }
    config[pointer_to(expand(row.hf)[0])] = std::visit(to_json, *value);
  }
}

Json quantization_of(const Target& target, const std::vector<PlannedTensor>& tensors) {
  const auto scheme = [&](int group) { return Json{{"group_size", group}, {"bits", target.bits}, {"mode", "affine"}}; };
  Json quantization = scheme(target.group);
  for (const PlannedTensor& tensor : tensors) {
    if (tensor.format->is_dense() || tensor.format->group == target.group) continue;
    quantization[tensor.name.substr(0, tensor.name.rfind('.'))] = scheme(tensor.format->group);
  }
  return quantization;
}

}  // namespace

std::string mlx_config(const Source& source, const std::vector<PlannedTensor>& tensors) {
  std::string text;
  reading_json("config.json", [&] {
    Json config = flattened(source.checkpoint.config());
    config["model_type"] = source.family.mlx.model_type;
    config["architectures"] = {source.family.mlx.python_class};
    if (!source.family.mlx.reads_rope_parameters) state_rotary(source, config);
    state_settings(source, config);
    config["quantization"] = config["quantization_config"] = quantization_of(source.job.target, tensors);
    text = config.dump(2) + "\n";
  });
  return text;
}

}  // namespace bitmill::convert
