// Reads how a checkpoint pools, and pools on the host.
#include "models/pooling.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "io/paths.h"
#include "models/builder.h"

namespace bitmill {
namespace {

Pooling::Kind read_kind(const std::filesystem::path& file, bool has_prompt) {
  const Json config = read_json_file(file);
  if (has_prompt && config.contains("include_prompt") && config["include_prompt"] == false) {
    fail(ErrorKind::unsupported, "{}: include_prompt is false, which is not supported with a default prompt",
         file.string());
  }
  std::string mode;
  reading_json(file.string(), [&] {
    mode = config.value("pooling_mode", "");
    if (!mode.empty()) return;
    for (const auto& entry : config.items()) {  // older files have a switch for each mode
      if (!entry.key().starts_with("pooling_mode_") || !entry.value().get<bool>()) continue;
      mode += (mode.empty() ? "" : " with ") + entry.key();
    }
  });
  if (mode == "mean" || mode == "pooling_mode_mean_tokens") return Pooling::Kind::mean;
  if (mode == "cls" || mode == "pooling_mode_cls_token") return Pooling::Kind::first_token;
  fail(ErrorKind::unsupported, "{} asks for the pooling '{}'; only mean and CLS are supported", file.string(), mode);
}

/// What sentence-transformers does before and after its modules.
Pooling read_text_settings(const std::filesystem::path& folder) {
  Pooling pooling;
  const auto with_key = [&](const char* name, const char* key, const auto& use) {
    const std::filesystem::path file = folder / name;
    if (std::error_code ignored; !exists(file, ignored)) return;
    const Json config = read_json_file(file);
    if (config.contains(key) && !config[key].is_null())
      reading_json(fmt::format("{} of {}", key, file.string()), [&] { use(config[key], config); });
  };
  with_key("sentence_bert_config.json", "do_lower_case",
           [&](const Json& value, const Json&) { value.get_to(pooling.lower_case); });
  with_key("config_sentence_transformers.json", "default_prompt_name", [&](const Json& name, const Json& config) {
    config.at("prompts").at(name.get<std::string>()).get_to(pooling.prompt);
  });
  with_key("config_sentence_transformers.json", "truncate_dim", [&](const Json& value, const Json&) {
    pooling.dimensions = static_cast<int64_t>(std::clamp(value.get<double>(), 0.0, 0x1p30));
  });
  return pooling;
}

Pooling read_folder(const Checkpoint& checkpoint) {
  const auto list = checkpoint.folder() / "modules.json";
  auto config = checkpoint.folder() / "1_Pooling" / "config.json";
  std::error_code ignored;
  Pooling pooling = read_text_settings(checkpoint.folder());
  bool listed = false;
  if (exists(list, ignored)) {
    reading_json(list.string(), [&] {
      for (const Json& module : read_json_file(list)) {
        const auto type = module.at("type").get<std::string>();
        if (type.ends_with(".Pooling")) {
          const auto name =
              (std::filesystem::path(module.at("path").get<std::string>()) / "config.json").lexically_normal();
          if (!is_inner_path(name.native())) {
            fail(ErrorKind::bad_file, "{} names {}, which is outside its folder", list.string(), name.string());
          }
          config = checkpoint.folder() / name;
          listed = true;
        } else if (type.ends_with(".Normalize")) {
          pooling.normalize = true;
        } else if (!type.ends_with(".Transformer")) {
          fail(ErrorKind::unsupported, "{} lists the module {}, which is not supported", list.string(), type);
        }
      }
    });
  }
  if (listed || exists(config, ignored)) pooling.kind = read_kind(config, !pooling.prompt.empty());
  return pooling;
}

}  // namespace

std::vector<float> Pooling::apply(std::span<const float> rows, int64_t width) const {
  if (kind == Kind::first_token) rows = rows.first(width);
  std::vector<double> sum(width);
  for (int64_t i = 0; i < std::ssize(rows); ++i) sum[i % width] += rows[i];
  const double length = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0));
  const int64_t tokens = std::ssize(rows) / width;
  const double divisor = normalize ? std::max(length, 1e-12) : static_cast<double>(tokens);
  std::vector<float> pooled(width);
  std::ranges::transform(sum, pooled.begin(), [&](double value) { return static_cast<float>(value / divisor); });
  if (dimensions > 0 && dimensions < width) pooled.resize(dimensions);
  return pooled;
}

// llama.cpp has a key only for the kind, and always normalises. The others are ours.
Pooling read_pooling(Builder& model) {
  const Settings& settings = model.settings();
  if (settings.is_gguf()) {
    return {.kind = settings.count("pooling_type") == 1 ? Pooling::Kind::mean : Pooling::Kind::first_token,
            .normalize = settings.flag("/bitmill.embedding.normalize"),
            .dimensions = std::min(settings.count_or_zero("/bitmill.embedding.dimensions"), model.hidden()),
            .prompt = settings.text("/bitmill.embedding.prompt"),
            .lower_case = settings.flag("/bitmill.embedding.lower_case")};
  }
  Pooling pooling = read_folder(model.checkpoint());
  pooling.dimensions = std::min(pooling.dimensions, model.hidden());
  model.state("pooling_type", pooling.kind == Pooling::Kind::mean ? 1 : 2);
  if (!pooling.normalize) model.state("/bitmill.embedding.normalize", false);
  if (pooling.dimensions > 0) model.state("/bitmill.embedding.dimensions", pooling.dimensions);
  if (!pooling.prompt.empty()) model.state("/bitmill.embedding.prompt", pooling.prompt);
  if (pooling.lower_case) model.state("/bitmill.embedding.lower_case", true);
  return pooling;
}

}  // namespace bitmill
