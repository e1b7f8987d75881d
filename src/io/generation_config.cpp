// Either kind of checkpoint first becomes one JSON object of settings, and only that is read or written.
#include "io/generation_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "io/checkpoint.h"
#include "io/json_number.h"

namespace bitmill {
namespace {

constexpr const char* kSuppressKey = "tokenizer.ggml.suppress_tokens";
constexpr const char* kOtherSettingsKey = "bitmill.generation_config";

struct NumberKey {
  const char* json;
  const char* gguf;
  bool whole = false;
};
constexpr size_t kDrawKeys = 4;  // the first ones, which say that tokens are drawn at random
constexpr std::array<NumberKey, 11> kNumberKeys{{{"temperature", "general.sampling.temp"},
                                                 {"top_k", "general.sampling.top_k", true},
                                                 {"top_p", "general.sampling.top_p"},
                                                 {"min_p", "general.sampling.min_p"},
                                                 {"repetition_penalty", "general.sampling.penalty_repeat"},
                                                 {"penalty_last_n", "general.sampling.penalty_last_n", true},
                                                 {"xtc_probability", "general.sampling.xtc_probability"},
                                                 {"xtc_threshold", "general.sampling.xtc_threshold"},
                                                 {"mirostat", "general.sampling.mirostat", true},
                                                 {"mirostat_tau", "general.sampling.mirostat_tau"},
                                                 {"mirostat_eta", "general.sampling.mirostat_eta"}}};

/// Those that are applied, and are not among the numbers above.
constexpr std::array kOtherSettings = {"do_sample",       "presence_penalty",      "frequency_penalty",
                                       "suppress_tokens", "begin_suppress_tokens", "bad_words_ids",
                                       "sequence_bias",   "no_repeat_ngram_size",  "min_length",
                                       "min_new_tokens",  "max_new_tokens",        "stop_strings"};

using enum GenerationConfig::Unapplied::Kind;
struct UnappliedKey {
  const char* name;
  GenerationConfig::Unapplied::Kind kind;
  const char* neutral;  // as JSON
};
constexpr std::array<UnappliedKey, 19> kUnapplied{{{"num_beams", search, "1"},
                                                   {"penalty_alpha", search, "0"},
                                                   {"typical_p", sampler, "1"},
                                                   {"top_h", sampler, "null"},
                                                   {"epsilon_cutoff", sampler, "0"},
                                                   {"eta_cutoff", sampler, "0"},
                                                   {"xtc_probability", sampler, "0"},
                                                   {"mirostat", sampler, "0"},
                                                   {"dola_layers", rule, "null"},
                                                   {"guidance_scale", rule, "1"},
                                                   {"encoder_repetition_penalty", rule, "1"},
                                                   {"encoder_no_repeat_ngram_size", rule, "0"},
                                                   {"exponential_decay_length_penalty", rule, "null"},
                                                   {"forced_bos_token_id", rule, "null"},
                                                   {"forced_eos_token_id", rule, "null"},
                                                   {"force_words_ids", rule, "null"},
                                                   {"token_healing", rule, "false"},
                                                   {"watermarking_config", rule, "null"},
                                                   {"max_time", rule, "null"}}};

bool draws_at_random(const Json& settings) {
  return std::any_of(kNumberKeys.begin(), kNumberKeys.begin() + kDrawKeys,
                     [&](const NumberKey& key) { return settings.contains(key.json); });
}

/// From one id, a list or null. Some files write -1 for none.
std::vector<int32_t> token_ids(const Json& value) {
  std::vector<int32_t> ids;
  for (const Json& item : value) {
    if (item.is_null()) continue;
    if (const int64_t id = whole_number(item); id >= 0 && id <= INT32_MAX) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

Json settings_of_gguf(const Checkpoint& checkpoint) {
  const GgufMetadata& metadata = checkpoint.metadata();
  const std::string source = fmt::format("{} in {}", kOtherSettingsKey, checkpoint.path().string());
  Json settings = parse_json(metadata.string(kOtherSettingsKey).value_or("{}"), source);
  if (!settings.is_object()) fail(ErrorKind::bad_file, "{} is not a JSON object", source);
  for (const NumberKey& key : kNumberKeys) {
    const std::optional<double> stored = metadata.real(key.gguf);
    if (!stored || !std::isfinite(*stored)) continue;
    const double value = std::clamp(*stored, -1e9, 1e9);
    // By way of its shortest spelling, the float nearest to 0.95 becomes 0.95 again.
    const auto real = Json::parse(fmt::format("{}", static_cast<float>(value))).get<double>();
    settings[key.json] = key.whole ? Json(static_cast<int64_t>(value)) : Json(real);
  }
  if (draws_at_random(settings)) settings["do_sample"] = settings.value("temperature", Json()) != 0;
  if (metadata.contains(kSuppressKey)) settings["suppress_tokens"] = metadata.integers(kSuppressKey);
  return settings;
}

Json settings_of_folder(const Checkpoint& checkpoint) {
  const Json& config = checkpoint.config();
  const std::filesystem::path path = checkpoint.folder() / "generation_config.json";
  std::error_code ignored;
  const Json file = exists(path, ignored) ? read_json_file(path) : config;  // where older models have the settings

  Json settings = Json::object();
  const auto take = [&](const char* name) {
    if (file.contains(name) && !file[name].is_null()) settings[name] = file[name];
  };
  for (const NumberKey& key : kNumberKeys) take(key.json);
  for (const char* name : kOtherSettings) take(name);
  for (const UnappliedKey& setting : kUnapplied) take(setting.name);

  std::vector<int32_t> ends;
  const auto take_ends = [&](const Json& holder, const std::filesystem::path& source) {
    if (!holder.contains("eos_token_id")) return;
    reading_json(source.string(), [&] { std::ranges::copy(token_ids(holder["eos_token_id"]), back_inserter(ends)); });
  };
  take_ends(config, checkpoint.folder() / "config.json");
  if (config.contains("text_config")) take_ends(config["text_config"], checkpoint.folder() / "config.json");
  take_ends(file, path);
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  if (!ends.empty()) settings["eos_token_id"] = ends;
  return settings;
}

class Reader {
 public:
  Reader(const Checkpoint& checkpoint, const Json& settings) : checkpoint_(checkpoint), settings_(settings) {}

  GenerationConfig read() && {
    with("do_sample", [&](const Json& value) { config_.do_sample = value.get<bool>(); });
    config_.temperature = number<float>("temperature", 0, 1e3, 1);
    config_.top_k = number<int32_t>("top_k", 0, INT32_MAX, 0);
    config_.top_p = number<float>("top_p", 0, 1, 1);
    config_.min_p = number<float>("min_p", 0, 1, 0);
    config_.repetition_penalty = number<float>("repetition_penalty", 1e-3, 1e3, 1);
    config_.presence_penalty = number<float>("presence_penalty", -1e3, 1e3, 0);
    config_.frequency_penalty = number<float>("frequency_penalty", -1e3, 1e3, 0);
    config_.penalty_last_n = number<int32_t>("penalty_last_n", 0, INT32_MAX, INT32_MAX);
    config_.no_repeat_ngram_size = number<int32_t>("no_repeat_ngram_size", 0, INT32_MAX, 0);
    config_.min_length = number<int32_t>("min_length", 0, INT32_MAX, 0);
    config_.min_new_tokens = number<int32_t>("min_new_tokens", 0, INT32_MAX, 0);
    config_.max_new_tokens = number<int32_t>("max_new_tokens", 1, INT32_MAX, INT32_MAX);
    with("eos_token_id", [&](const Json& ids) { config_.end_tokens = token_ids(ids); });
    with("suppress_tokens", [&](const Json& ids) { config_.suppress_tokens = token_ids(ids); });
    with("begin_suppress_tokens", [&](const Json& ids) { config_.begin_suppress_tokens = token_ids(ids); });
    with("bad_words_ids", [&](const Json& words) { read_bad_words(words); });
    with("sequence_bias", [&](const Json& pairs) { read_biases(pairs); });
    with("stop_strings", [&](const Json& stops) {  // one string or a list
      for (const Json& stop : stops) config_.stop_strings.push_back(stop.get<std::string>());
      std::erase(config_.stop_strings, "");
    });
    for (const auto& [name, kind, neutral] : kUnapplied) {
      if (settings_.contains(name) && settings_[name] != Json::parse(neutral))
        config_.unapplied.push_back({name, kind});
    }
    return std::move(config_);
  }

 private:
  void with(const char* name, const std::function<void(const Json&)>& body) const {
    if (!settings_.contains(name)) return;
    reading_json(fmt::format("the generation setting `{}` of {}", name, checkpoint_.path().string()),
                 [&] { body(settings_[name]); });
  }

  /// Below its range a setting is off: publishers write -1 or 0 for that.
  template <class T>
  [[nodiscard]] std::optional<T> number(const char* name, double least, double most, double off) const {
    std::optional<T> result;
    with(name, [&](const Json& json) {
      const auto value = json.get<double>();
      result = static_cast<T>(value < least ? off : std::min(value, most));
    });
    return result;
  }

  void read_bad_words(const Json& words) {
    for (const Json& word : words) {
      std::vector<int32_t> ids = token_ids(word);
      const bool is_end = ids.size() == 1 && std::ranges::binary_search(config_.end_tokens, ids[0]);
      if (!ids.empty() && ids.size() == word.size() && !is_end) config_.bad_words_ids.push_back(std::move(ids));
    }
  }

  void read_biases(const Json& pairs) {
    for (const Json& pair : pairs) {
      std::vector<int32_t> ids = token_ids(pair.at(0));
      if (ids.empty() || ids.size() != pair[0].size()) continue;
      if (pair.at(1).is_null()) {  // Python's -Infinity
        config_.bad_words_ids.push_back(std::move(ids));
      } else {
        const double bias = std::clamp(pair[1].get<double>(), -1e4, 1e4);
        config_.sequence_bias.push_back({std::move(ids), static_cast<float>(bias)});
      }
    }
  }

  const Checkpoint& checkpoint_;
  const Json& settings_;
  GenerationConfig config_;
};

}  // namespace

Json generation_settings(const Checkpoint& checkpoint) {
  return checkpoint.kind() == CheckpointKind::gguf ? settings_of_gguf(checkpoint) : settings_of_folder(checkpoint);
}

GenerationConfig read_generation_config(const Checkpoint& checkpoint) {
  const Json settings = generation_settings(checkpoint);
  return Reader(checkpoint, settings).read();
}

std::vector<GenerationKey> generation_gguf_keys(const Checkpoint& checkpoint) {
  Json rest = generation_settings(checkpoint);
  const GenerationConfig config = Reader(checkpoint, rest).read();
  if (config.do_sample == false) rest["temperature"] = 0;  // how llama.cpp says it
  if (draws_at_random(rest)) rest.erase("do_sample");
  if (config.end_tokens.size() < 2) rest.erase("eos_token_id");  // the tokenizer's keys have room for it

  std::vector<GenerationKey> keys;
  for (const NumberKey& key : kNumberKeys) {
    if (!rest.contains(key.json) || !rest[key.json].is_number()) continue;
    const double value = std::clamp(rest[key.json].get<double>(), -1.0, 1e9);
    key.whole ? keys.emplace_back(key.gguf, static_cast<int32_t>(value))
              : keys.emplace_back(key.gguf, static_cast<float>(value));
    rest.erase(key.json);
  }
  rest.erase("suppress_tokens");
  if (!config.suppress_tokens.empty()) keys.emplace_back(kSuppressKey, config.suppress_tokens);
  if (!rest.empty()) keys.emplace_back(kOtherSettingsKey, rest.dump());
  return keys;
}

}  // namespace bitmill
