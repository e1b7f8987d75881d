// A folder's chat templates and recommended sampling, as GGUF keys.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "convert/outputs.h"
#include "io/json.h"
#include "text/settings.h"

namespace bitmill::convert {

void add_chat_settings(const Checkpoint& checkpoint, GgufKeys& keys) {
  std::vector<std::string> others;
  for (const auto& [name, source] : text::read_chat_templates(checkpoint)) {
    keys.set("tokenizer.chat_template" + (name == "default" ? "" : "." + others.emplace_back(name)), source);
  }
  if (!others.empty()) keys.set("tokenizer.chat_templates", others);

  const std::filesystem::path path = checkpoint.folder() / "generation_config.json";
  if (std::error_code ignored; !exists(path, ignored)) return;
  const Json config = read_json_file(path);
  for (const SamplingKey& key : kSamplingKeys) {
    if (!config.contains(key.json) || !config[key.json].is_number()) continue;
    const double value = std::clamp(config[key.json].get<double>(), -1.0, 1e9);
    key.whole ? keys.set(key.gguf, static_cast<int32_t>(value)) : keys.set(key.gguf, static_cast<float>(value));
  }
  if (config.contains("do_sample") && config["do_sample"] == false) keys.set(kSamplingKeys[0].gguf, 0.0F);
}

}  // namespace bitmill::convert
