// A folder's chat templates and generation settings, as GGUF keys.
#include "convert/outputs.h"
#include "io/generation_config.h"
#include "text/settings.h"

namespace bitmill::convert {

void add_chat_settings(const Checkpoint& checkpoint, GgufKeys& keys) {
  std::vector<std::string> others;
  for (const auto& [name, source] : text::read_chat_templates(checkpoint)) {
    keys.set("tokenizer.chat_template" + (name == "default" ? "" : "." + others.emplace_back(name)), source);
  }
  if (!others.empty()) keys.set("tokenizer.chat_templates", others);

  for (const GenerationKey& key : generation_gguf_keys(checkpoint)) {
    std::visit([&](const auto& value) { keys.set(key.first, value); }, key.second);
  }
}

}  // namespace bitmill::convert
