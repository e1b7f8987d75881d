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
  for (const char* key : {"text_config", "vision_config", "audio_config", "_name_or_path", "auto_map", "model_file"})
    config.erase(key);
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
  const auto real = [&](const char* name) { return settings.real({std::string("rope.scaling.") + name, ""}); };
  if (rotary.kind == "yarn" && !source.has("/rope_freqs.weight")) {
    const int64_t trained = settings.count({"context_length", ""}, source.network.context);
    Json scaling = {
        {"rope_type", "yarn"},
        {"factor", tidy(*real("factor"))},
        {"original_max_position_embeddings", settings.count({"rope.scaling.original_context_length", ""}, trained)},
        {"beta_fast", real("yarn_beta_fast").value_or(32)},
        {"beta_slow", real("yarn_beta_slow").value_or(1)}};
    if (real("attn_factor") || real("yarn_attn_factor")) scaling["attention_factor"] = tidy(rotary.magnitude);
    return scaling;
  }
  if (rotary.magnitude != 1) source.refuse("config.json cannot name its RoPE scaling");
  const std::vector<float> divisors = divisors_of(rotary);
  const double factor = tidy(divisors[0], 6);
  if (!std::ranges::all_of(divisors, [&](float d) { return tidy(d, 6) == factor; }))
    return llama3_scaling(source, rotary);
  return factor == 1 ? Json() : Json{{"rope_type", "linear"}, {"factor", factor}};
}

/// In the older form, at the top level.
void state_rotary(const Source& source, Json& config) {
  if (const Inventory::Rotary* sliding = source.rotary(true)) {
    if (!sliding->kind.empty() && sliding->kind != "default") source.refuse("mlx-lm scales no RoPE of a sliding layer");
    config["rope_local_base_freq"] = sliding->base;
  }
  if (const Inventory::Rotary* rotary = source.rotary(false)) {
    Json scaling;
    if (source.settings.is_gguf()) {
      scaling = scaling_of_gguf(source, *rotary);
    } else if (!rotary->kind.empty() && rotary->kind != "default") {
      std::string path = "/" + rotary->section.substr(0, rotary->section.size() - 1);
      std::ranges::replace(path, '.', '/');
      scaling = config.at(Json::json_pointer(path));
      scaling.erase("rope_theta");
    }
    if (2 * std::ssize(rotary->frequencies) != source.inventory.attentions[0].dim) {
      source.refuse("mlx-lm rotates whole heads, and this model only a part of each");
    }
    config["rope_scaling"] = scaling;
    config["rope_theta"] = rotary->base;
  }
  config.erase("rope_parameters");
}

void state_experts(const Source& source, Json& config) {
  const auto fallback = [&](const char* key, const Json& value) { config.emplace(key, value); };
  const bool is_mixtral = source.family.kind == Kind::llama;
  config[is_mixtral ? "num_local_experts" : "num_experts"] = source.experts();
  config[source.family.kind == Kind::gemma4 ? "top_k_experts" : "num_experts_per_tok"] = source.experts_used();
  config[is_mixtral ? "intermediate_size" : "moe_intermediate_size"] = source.expert_width();
  fallback("intermediate_size", source.expert_width());
  if (source.family.kind == Kind::qwen_hybrid) config["norm_topk_prob"] = true;
  if (source.family.kind != Kind::qwen) return;
  fallback("norm_topk_prob", source.settings.is_gguf());
  fallback("decoder_sparse_step", 1);
  if (config["mlp_only_layers"].is_null()) config["mlp_only_layers"] = Json::array();
}

void state_layer_kinds(const Source& source, Json& config) {
  const Kind kind = source.family.kind;
  const bool hybrid = kind == Kind::qwen_hybrid;
  config["layer_types"] = Json::array();
  for (const bool local : source.local_layers()) {
    config["layer_types"].push_back(!local ? "full_attention" : hybrid ? "linear_attention" : "sliding_attention");
  }
  if (const Inventory::Attention* sliding = source.attention(true)) config["sliding_window"] = sliding->window;
  if (kind == Kind::gemma4) return;
  if (!source.global_period()) source.refuse("mlx-lm needs its global layers to come at even steps");
  config[hybrid ? "full_attention_interval" : "sliding_window_pattern"] = *source.global_period();
}

void state_gemma4(const Source& source, Json& config) {
  const Inventory::Attention& global = *source.attention(false);
  const bool v_is_k = source.settings.boolean({"", "attention_k_eq_v"}).value_or(false);
  if (!v_is_k && global.kv != config["num_key_value_heads"]) source.refuse("its layers differ in their KV heads");
  config.erase("per_layer_config");
  config["global_head_dim"] = global.dim;
  config["num_global_key_value_heads"] = global.kv;
  config["num_kv_shared_layers"] = source.inventory.layers - std::ssize(source.network.caches);
  config["hidden_size_per_layer_input"] = source.length_of("per_layer_proj_norm.weight");
  config["vocab_size_per_layer_input"] =
      std::max(source.length_of("per_layer_token_embd.weight"), source.network.vocab);
  config.emplace("use_double_wide_mlp", false);
  config.emplace("final_logit_softcapping", nullptr);
}

void state_decoder(const Source& source, Json& config) {
  const Kind kind = source.family.kind;
  const Inventory::Attention& first = *source.attention(
      kind == Kind::gemma4 ? source.attention(true) != nullptr : source.inventory.attentions[0].window > 0);
  const std::vector<int64_t> widths = source.mlp_widths();
  const auto dense = std::ranges::find_if(widths, [](int64_t width) { return width > 0; });
  if (kind != Kind::gemma4) {
    const auto unlike = [&](const Inventory::Attention& layer) {
      return layer.queries != first.queries || layer.kv != first.kv;
    };
    if (std::ranges::any_of(source.inventory.attentions, unlike) ||
        std::ranges::any_of(widths, [&](int64_t width) { return width > 0 && width != *dense; })) {
      source.refuse("its layers differ in their heads or widths");
    }
  }
  config.update({{"hidden_size", source.network.hidden},
                 {"num_hidden_layers", source.inventory.layers},
                 {"num_attention_heads", first.queries},
                 {"num_key_value_heads", first.kv},
                 {"head_dim", first.dim},
                 {"rms_norm_eps", tidy(source.network.head_norm.eps)}});
  config.emplace("max_position_embeddings", source.network.context);
  if (dense != widths.end()) config["intermediate_size"] = *dense;
  if (source.experts() > 0) state_experts(source, config);
  if (kind != Kind::gemma4 && kind != Kind::qwen_hybrid) state_rotary(source, config);
  if (kind != Kind::llama && kind != Kind::qwen) state_layer_kinds(source, config);
  if (kind == Kind::gemma4) state_gemma4(source, config);
  if (kind == Kind::gemma3) {
    config["query_pre_attn_scalar"] = std::lround(std::pow(*first.scale, -2));
    if (source.network.logit_cap > 0) config["final_logit_softcapping"] = tidy(source.network.logit_cap);
  }
  if (kind == Kind::llama && source.settings.is_gguf()) {
    config["attention_bias"] = source.has("attn_q.bias") || source.has("attn_qkv.bias");
    config["mlp_bias"] = source.has("ffn_up.bias");
  }
}

void state_gpt2(const Source& source, Json& config) {
  if (source.has("output.weight")) source.refuse("mlx-lm's GPT-2 has no head but its embedding");
  config.update({{"n_embd", source.network.hidden},
                 {"n_layer", source.inventory.layers},
                 {"n_head", source.inventory.attentions[0].queries},
                 {"n_inner", source.mlp_widths()[0]},
                 {"n_ctx", source.network.context},
                 {"n_positions", source.network.context},
                 {"layer_norm_epsilon", tidy(source.layer_norm_eps())}});
}

/// The folder says these, and bitmill follows them, so they are no reason to refuse it.
void note_what_mlx_lm_ignores(const Source& source, const Json& config) {
  const Kind kind = source.family.kind;
  const auto ignored = [&](std::string_view setting) {
    source.job.note(fmt::format("mlx-lm ignores this model's {}, and will compute other logits", setting));
  };
  if (const auto activation = source.unusual_activation()) ignored(*activation);
  if (kind == Kind::gemma3 && source.network.logit_cap > 0) ignored("final_logit_softcapping");
  const auto rescaled = [](const Inventory::Attention& layer) {
    return layer.scale && std::abs(*layer.scale * std::sqrt(layer.dim) - 1) > 1e-5;
  };
  if (kind == Kind::gpt2 && std::ranges::any_of(source.inventory.attentions, rescaled)) ignored("attention scale");
  if (kind != Kind::llama && kind != Kind::qwen) return;
  const bool has_experts = source.experts() > 0;
  if (has_experts && !config.value("rope_scaling", Json()).is_null()) ignored("rope_scaling");
  const int64_t window = source.network.window();
  const bool listed = kind == Kind::llama && !has_experts && !config.value("layer_types", Json()).is_null();
  if (window > 0 && window < source.network.context && !listed) {
    ignored(fmt::format("sliding_window of {} tokens", window));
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
  if (source.inventory.attentions.empty()) source.refuse("it has no attention layer");
  if (source.has("output.bias")) source.refuse("mlx-lm has no bias on the head");
  std::string text;
  reading_json("config.json", [&] {
    Json config = flattened(source.checkpoint.config());
    config["model_type"] = source.family.model_types[0];
    config["architectures"] = {source.family.python_class};
    config["vocab_size"] = source.network.vocab;
    config["tie_word_embeddings"] = !source.has("output.weight");
    source.family.kind == Kind::gpt2 ? state_gpt2(source, config) : state_decoder(source, config);
    note_what_mlx_lm_ignores(source, config);
    config["quantization"] = config["quantization_config"] = quantization_of(source.job.target, tensors);
    text = config.dump(2) + "\n";
  });
  return text;
}

}  // namespace bitmill::convert
