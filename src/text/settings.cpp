// Where several files may hold a setting, they are consulted in the order that `transformers` uses.
#include "text/settings.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "io/checkpoint.h"
#include "text/tokenizer/json_file.h"

namespace bitmill::text {
namespace {

/// Runs `body` on a JSON file of the folder, if it exists.
void with_file(const Checkpoint& checkpoint, const char* name, const std::function<void(const Json&)>& body) {
  const std::filesystem::path path = checkpoint.folder() / name;
  if (std::filesystem::exists(path)) reading_json(path.string(), [&] { body(read_json_file(path)); });
}

NamedTexts read_gguf_tokens(const GgufMetadata& metadata) {
  const std::vector<std::string_view> texts = metadata.strings("tokenizer.ggml.tokens");
  NamedTexts tokens;
  for (const TokenRole& role : kTokenRoles) {
    const int64_t id = metadata.integer(fmt::format("tokenizer.ggml.{}_token_id", role.gguf_name)).value_or(-1);
    if (id >= 0 && id < std::ssize(texts)) tokens[role.name] = texts[id];
  }
  return tokens;
}

}  // namespace

NamedTexts read_named_tokens(const Checkpoint& checkpoint) {
  if (checkpoint.kind() == CheckpointKind::gguf) return read_gguf_tokens(checkpoint.metadata());
  NamedTexts tokens;  // an empty text stands for a null, which says that there is no such token
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    with_file(checkpoint, name, [&](const Json& file) {
      for (const TokenRole& role : kTokenRoles) {
        if (!file.contains(role.name)) continue;
        const Json& token = file[role.name].is_object() ? file[role.name].at("content") : file[role.name];
        tokens.emplace(role.name, token.is_null() ? "" : token.get<std::string>());
      }
    });
  }
  // Older folders, such as GPT-2's, leave these two to the defaults of a Python class. The config has their ids.
  const std::filesystem::path path = checkpoint.folder() / "tokenizer.json";
  if (!tokens.contains("eos_token") && checkpoint.config().contains("eos_token_id") && std::filesystem::exists(path)) {
    reading_json(path.string(), [&] {
      for (const Json& token : TokenizerFile(path).tree.value("added_tokens", Json())) {
        for (const std::string name : {"bos_token", "eos_token"}) {
          if (token.at("id") != checkpoint.config().value(name + "_id", Json())) continue;
          tokens.emplace(name, token.at("content").get<std::string>());
        }
      }
    });
  }
  std::erase_if(tokens, [](const auto& token) { return token.second.empty(); });
  return tokens;
}

NamedTexts read_chat_templates(const Checkpoint& checkpoint) {
  NamedTexts templates;
  if (checkpoint.kind() == CheckpointKind::gguf) {
    const GgufMetadata& metadata = checkpoint.metadata();
    if (const auto source = metadata.string("tokenizer.chat_template")) templates["default"] = *source;
    if (const auto source = metadata.string("tokenizer.chat_template.tool_use")) templates["tool_use"] = *source;
    return templates;
  }
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   std::pair{"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    const std::filesystem::path path = checkpoint.folder() / file;
    // Mapping refuses a pipe or a device, which might never end.
    if (std::filesystem::exists(path)) templates[name] = read_text_file(MappedFile(path).path());
  }
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    if (!templates.empty()) break;
    with_file(checkpoint, name, [&](const Json& file) {
      for (const Json& entry : file.value("chat_template", Json())) {  // one string, a list or null
        if (entry.is_string()) {
          templates["default"] = entry.get<std::string>();
        } else {
          templates[entry.at("name").get<std::string>()] = entry.at("template").get<std::string>();
        }
      }
    });
  }
  return templates;
}

}  // namespace bitmill::text
