// Reads how a checkpoint pools, and finishes its vectors.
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
  if (mode == "lasttoken" || mode == "pooling_mode_lasttoken") return Pooling::Kind::last_token;
  fail(ErrorKind::unsupported, "{} asks for the pooling '{}'; only mean, CLS and the last token are supported",
       file.string(), mode);
}

/// Calls `use(value, whole file)` if the folder has the file, and the file the key.
template <class Use>
void with_key(const std::filesystem::path& file, const char* key, const Use& use) {
  if (std::error_code ignored; !exists(file, ignored)) return;
  const Json config = read_json_file(file);
  if (!config.contains(key) || config[key].is_null()) return;
  reading_json(fmt::format("{} of {}", key, file.string()), [&] { use(config[key], config); });
}

int64_t count_of(const Json& value) { return static_cast<int64_t>(std::clamp(value.get<double>(), 0.0, 0x1p30)); }

/// What sentence-transformers does before and after its modules.
Pooling read_text_settings(const std::filesystem::path& folder) {
  Pooling pooling;
  const std::filesystem::path general = folder / "config_sentence_transformers.json";
  with_key(folder / "sentence_bert_config.json", "do_lower_case",
           [&](const Json& value, const Json&) { value.get_to(pooling.lower_case); });
  with_key(general, "default_prompt_name", [&](const Json& name, const Json& config) {
    config.at("prompts").at(name.get<std::string>()).get_to(pooling.prompt);
  });
  with_key(general, "truncate_dim", [&](const Json& value, const Json&) { pooling.dimensions = count_of(value); });
  return pooling;
}

struct Module {
  std::string type;
  std::string path;
};

std::vector<Module> read_modules(const Checkpoint& checkpoint) {
  const auto list = checkpoint.folder() / "modules.json";
  std::vector<Module> modules;
  if (std::error_code ignored; !exists(list, ignored)) return modules;
  reading_json(list.string(), [&] {
    for (const Json& module : read_json_file(list)) {
      modules.push_back({module.at("type").get<std::string>(), module.value("path", "")});
    }
  });
  return modules;
}

/// The first is the module 2_Dense, and GGUF's dense_2.
std::string next_dense(const Pooling& pooling) { return fmt::format("dense_{}", pooling.dense.size() + 2); }
std::string tanh_key(const std::string& dense) { return fmt::format("/bitmill.embedding.{}_tanh", dense); }

void add_dense(Builder& model, Pooling& pooling, bool tanh) {
  const std::string name = next_dense(pooling);
  const int64_t inputs = pooling.dense.empty() ? model.hidden() : pooling.dense.back().outputs;
  const Linear layer = model.linear({{name, std::max<int64_t>(model.rows_of(name + ".weight"), 1)}}, inputs);
  pooling.dense.push_back({layer.weight, layer.bias, layer.outputs, tanh});
  model.state(name + "_feat_in", inputs);
  model.state(name + "_feat_out", layer.outputs);
  if (tanh) model.state(tanh_key(name), true);
}

void read_dense(Builder& model, Pooling& pooling, const std::filesystem::path& file) {
  const Json config = read_json_file(file);
  std::string activation;
  reading_json(file.string(), [&] { activation = config.value("activation_function", "Tanh"); });
  const bool tanh = activation.ends_with("Tanh");
  if ((!tanh && !activation.ends_with("Identity")) ||
      (config.contains("use_residual") && config["use_residual"] == true)) {
    fail(ErrorKind::unsupported, "{}: only a Dense module with Tanh or Identity, and no residual, is supported",
         file.string());
  }
  add_dense(model, pooling, tanh);
}

Pooling read_folder(Builder& model) {
  const std::filesystem::path& folder = model.checkpoint().folder();
  const std::string list = (folder / "modules.json").string();
  auto config = folder / "1_Pooling" / "config.json";
  Pooling pooling = read_text_settings(folder);
  bool listed = false;
  for (const auto& [type, path] : read_modules(model.checkpoint())) {
    const auto name = (std::filesystem::path(path) / "config.json").lexically_normal();
    const bool dense_fits = listed && !pooling.normalize && pooling.dense.size() < 2;
    if (type.ends_with(".Pooling")) {
      if (!is_inner_path(name.native()))
        fail(ErrorKind::bad_file, "{} names {}, which is outside its folder", list, name.string());
      config = folder / name;
      listed = true;
    } else if (type.ends_with(".Dense") && dense_fits && path == fmt::format("{}_Dense", pooling.dense.size() + 2)) {
      read_dense(model, pooling, folder / name);
    } else if (type.ends_with(".Normalize")) {
      pooling.normalize = true;
    } else if (!type.ends_with(".Transformer")) {
      fail(ErrorKind::unsupported, "{} lists the module {}, which is not supported", list, type);
    }
  }
  if (std::error_code ignored; listed || exists(config, ignored))
    pooling.kind = read_kind(config, !pooling.prompt.empty());

  model.state("pooling_type", static_cast<int64_t>(pooling.kind) + 1);
  if (!pooling.normalize) model.state("/bitmill.embedding.normalize", false);
  if (pooling.dimensions > 0) model.state("/bitmill.embedding.dimensions", pooling.dimensions);
  if (!pooling.prompt.empty()) model.state("/bitmill.embedding.prompt", pooling.prompt);
  if (pooling.lower_case) model.state("/bitmill.embedding.lower_case", true);
  return pooling;
}

// llama.cpp has keys only for the kind, which it numbers from 1, and always normalises. The others are ours.
Pooling read_keys(Builder& model) {
  const Settings& settings = model.settings();
  Pooling pooling{.kind = static_cast<Pooling::Kind>(settings.count("pooling_type") - 1),
                  .normalize = settings.flag("/bitmill.embedding.normalize"),
                  .dimensions = settings.count_or_zero("/bitmill.embedding.dimensions"),
                  .prompt = settings.text("/bitmill.embedding.prompt"),
                  .lower_case = settings.flag("/bitmill.embedding.lower_case")};
  while (pooling.dense.size() < 2 && model.has(next_dense(pooling) + ".weight")) {
    add_dense(model, pooling, settings.flag(tanh_key(next_dense(pooling))));
  }
  return pooling;
}

void scale_to_unit_length(std::vector<float>& vector) {
  const auto add_square = [](double sum, double value) { return sum + value * value; };
  const double length = std::max(std::sqrt(std::accumulate(vector.begin(), vector.end(), 0.0, add_square)), 1e-12);
  for (float& value : vector) value = static_cast<float>(value / length);
}

}  // namespace

int64_t Pooling::width(int64_t hidden) const {
  const int64_t whole = dense.empty() ? hidden : dense.back().outputs;
  return dimensions > 0 ? std::min(dimensions, whole) : whole;
}

void Pooling::finish(std::vector<float>& vector, int64_t fewer) const {
  if (normalize) scale_to_unit_length(vector);
  if (dimensions > 0 && dimensions < std::ssize(vector)) vector.resize(dimensions);
  if (fewer == 0 || fewer >= std::ssize(vector)) return;
  vector.resize(fewer);
  if (normalize) scale_to_unit_length(vector);
}

Family with_pooling(Family family) {
  // clang-format off
  family.settings.insert(family.settings.end(), {
      {"/bitmill.embedding.normalize", "", true}, {"/bitmill.embedding.dimensions", ""},
      {"/bitmill.embedding.prompt", ""}, {"/bitmill.embedding.lower_case", ""}, {"/bitmill.embedding.longest", ""},
      {"dense_2_feat_in", ""}, {"dense_2_feat_out", ""}, {"/bitmill.embedding.dense_2_tanh", ""},
      {"dense_3_feat_in", ""}, {"dense_3_feat_out", ""}, {"/bitmill.embedding.dense_3_tanh", ""}});
  family.tensors.insert(family.tensors.end(), {{"dense_2", "/2_Dense/linear"}, {"dense_3", "/3_Dense/linear"}});
  // clang-format on
  return family;
}

bool has_pooling(const Builder& model) {
  if (model.settings().is_gguf()) {
    const int64_t type = model.settings().count_or_zero("pooling_type");
    return type >= 1 && type <= 3;
  }
  return std::ranges::any_of(read_modules(model.checkpoint()),
                             [](const Module& m) { return m.type.ends_with(".Pooling"); });
}

void read_pooling(Builder& model) {
  Pooling pooling = model.settings().is_gguf() ? read_keys(model) : read_folder(model);
  pooling.longest = read_longest_text(model);
  model.network().pooling = std::move(pooling);
  model.network().output = Output::embedding;
  model.cannot_write(kMlx, "mlx-lm does not run embedding models");
}

int64_t read_longest_text(Builder& model) {
  if (model.settings().is_gguf()) return model.settings().count_or_zero("/bitmill.embedding.longest");
  int64_t longest = 0;
  const auto take = [&](const Json& value, const Json&) { longest = count_of(value); };
  with_key(model.checkpoint().folder() / "sentence_bert_config.json", "max_seq_length", take);
  if (longest == 0) with_key(model.checkpoint().folder() / "tokenizer_config.json", "model_max_length", take);
  if (longest == 0 || longest >= model.network().context) return 0;
  model.state("/bitmill.embedding.longest", longest);
  return longest;
}

}  // namespace bitmill
