#include "io/hub/listing.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/strings.h"
#include "io/shards.h"

namespace bitmill::hub {
namespace {

using Names = std::vector<std::string>;

/// A GGUF file's path without its shard numbers and its extension.
std::string stem_of(const std::string& name) {
  const std::optional<ShardName> shard = ShardName::parse(name);
  return shard ? shard->stem : name.substr(0, name.rfind('.'));
}

/// As a whole word, so that Q4_K is not found in Q4_K_M, nor F16 in BF16. Of several, the shortest name wins.
const std::string* find_variant(const Names& models, std::string_view variant) {
  // A whole name, of any shard, comes first.
  const std::optional<ShardName> shard = ShardName::parse(variant);
  const auto exact = std::ranges::find(models, shard ? shard->sibling(1) : std::string(variant));
  if (exact != models.end()) return &*exact;
  const std::string word = lowercase(variant);
  const std::string* best = nullptr;
  for (const std::string& model : models) {
    const std::string name = "/" + lowercase(model);
    for (size_t at = name.find(word, 1); at != std::string::npos; at = name.find(word, at + 1)) {
      const char before = name[at - 1];
      const char after = name[at + word.size()];
      const bool whole = std::string_view("/-._").find(before) != std::string_view::npos &&
                         (after == '\0' || after == '/' || after == '-' || after == '.');
      if (whole && (best == nullptr || stem_of(model).size() < stem_of(*best).size())) best = &model;
    }
  }
  return best;
}

Selection select_gguf(const Names& models, std::string_view repo, std::string_view variant) {
  const std::string* chosen = nullptr;
  if (!variant.empty()) {
    chosen = find_variant(models, variant);
  } else if (models.size() == 1) {
    chosen = models.data();
  } else {
    for (const char* usual : {"Q8_0", "Q4_0", "Q4_K_M"}) {  // the last is preferred
      if (const std::string* found = find_variant(models, usual)) chosen = found;
    }
  }
  if (chosen == nullptr) {
    std::string choices;
    for (const std::string& model : models) choices += (choices.empty() ? "" : ", ") + stem_of(model);
    fail(ErrorKind::invalid_argument, "{} has no {} file; after the colon, name one of {}", repo,
         variant.empty() ? "Q4_K_M" : variant, choices);
  }
  const std::optional<ShardName> shard = ShardName::parse(*chosen);
  Selection selection{{*chosen}, *chosen};
  for (int number = 2; shard && number <= shard->count; ++number) selection.files.push_back(shard->sibling(number));
  return selection;
}

/// The same choice as `safetensors_files` makes in a folder. It leaves out a second copy such as
/// consolidated.safetensors.
Names safetensors_in(const Names& files) {
  Names names;
  for (const std::string& name : files) {
    if (name.ends_with(".safetensors") && name.find('/') == std::string::npos) names.push_back(name);
  }
  const auto is_model = [](const std::string& name) { return name.starts_with("model"); };
  if (std::any_of(names.begin(), names.end(), is_model)) std::erase_if(names, std::not_fn(is_model));
  return names;
}

/// Of a sentence-transformers module, such as 1_Pooling/config.json.
bool is_module_config(const std::string& name) {
  const size_t digits = name.find_first_not_of("0123456789");
  return name.ends_with("/config.json") && std::ranges::count(name, '/') == 1 && digits > 0 && name[digits] == '_';
}

}  // namespace

Selection select_files(const Listing& listing, std::string_view repo, std::string_view variant, bool weights) {
  const auto has = [&](const char* name) {
    return std::binary_search(listing.files.begin(), listing.files.end(), name);
  };
  const Names ggufs = gguf_models(listing.files);
  const Names safetensors = safetensors_in(listing.files);
  if (!ggufs.empty() && (!variant.empty() || safetensors.empty())) return select_gguf(ggufs, repo, variant);
  if (!variant.empty()) {
    fail(ErrorKind::invalid_argument, "{} has no GGUF files; drop \":{}\", or use --quantize {}", repo, variant,
         variant);
  }

  Selection selection;
  const auto take = [&](std::initializer_list<const char*> names) {
    std::copy_if(names.begin(), names.end(), std::back_inserter(selection.files), has);
  };
  take({"config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
        "preprocessor_config.json", "processor_config.json", "chat_template.jinja", "chat_template.json",
        "additional_chat_templates/tool_use.jinja", "modules.json", "sentence_bert_config.json",
        "config_sentence_transformers.json", "tokenizer.json", "adapter_config.json", "hadamard_packing.json"});
  if (!has("tokenizer.json")) take({"tiktoken.model"});
  std::ranges::copy_if(listing.files, std::back_inserter(selection.files), is_module_config);
  if (weights ? safetensors.empty() : selection.files.empty()) {
    fail(ErrorKind::unsupported, "{} holds no model in GGUF or safetensors form", repo);
  }
  if (weights) {
    take({"model.safetensors.index.json", "2_Dense/model.safetensors", "3_Dense/model.safetensors"});
    selection.files.insert(selection.files.end(), safetensors.begin(), safetensors.end());
  }
  return selection;
}

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace bitmill::hub
