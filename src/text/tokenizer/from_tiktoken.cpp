// Reads Kimi K2's tiktoken.model: a line for each token, with its bytes in base64 and its rank, which is also its id.
// The file has no pattern, and the special tokens are in tokenizer_config.json.
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/base64.h"
#include "base/error.h"
#include "base/mapped_file.h"
#include "base/strings.h"
#include "io/checkpoint.h"
#include "text/tokenizer/recipes.h"
#include "text/tokenizer/spec.h"

namespace bitmill {
namespace {

using namespace text;

void read_ranks(std::string_view lines, Vocabulary& vocabulary) {
  while (!lines.empty()) {
    const std::string_view line = trimmed(lines.substr(0, lines.find('\n')));
    lines.remove_prefix(std::min(lines.find('\n'), lines.size() - 1) + 1);
    if (line.empty()) continue;
    const int32_t rank = vocabulary.size();
    const size_t space = line.find(' ');
    const std::optional<std::string> bytes = decode_base64(line.substr(0, space));
    if (space == std::string_view::npos || !bytes || bytes->empty() || line.substr(space + 1) != std::to_string(rank)) {
      fail(ErrorKind::bad_file, "tiktoken.model has no line for rank {} where one is due", rank);
    }
    vocabulary.set(rank, spelling_of_bytes(*bytes), TokenKind::normal);
  }
}

void read_special_tokens(const Json& config, Vocabulary& vocabulary, TokenizerSpec& spec) {
  for (const auto& [key, token] : config.at("added_tokens_decoder").items()) {
    int32_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc() || end != key.data() + key.size()) {
      fail(ErrorKind::bad_file, "tokenizer_config.json: '{}' is no token's id", key);
    }
    const auto& content = token.at("content").get_ref<const std::string&>();
    const bool control = token.value("special", false);
    vocabulary.set(id, content, control ? TokenKind::control : TokenKind::added);
    spec.added.push_back({id, control});
  }
}

}  // namespace

TokenizerSpec read_tiktoken_tokenizer(const Checkpoint& checkpoint) {
  const Json config = read_json_file(checkpoint.folder() / "tokenizer_config.json");
  const auto vocabulary = std::make_shared<Vocabulary>();
  TokenizerSpec spec{.vocabulary = vocabulary};
  read_ranks(MappedFile(checkpoint.folder() / "tiktoken.model").text(), *vocabulary);
  reading_json("tokenizer_config.json", [&] {
    if (config.value("tokenizer_class", "") != "TikTokenTokenizer") {
      fail(ErrorKind::unsupported, "tiktoken.model is read only for Kimi's tokenizer_class, TikTokenTokenizer");
    }
    read_special_tokens(config, *vocabulary, spec);
  });

  for (const std::string& pattern : find_recipe("kimi-k2").patterns)
    spec.pre_tokenizers.push_back(split(Pattern(pattern)));
  spec.pre_tokenizers.push_back(spell_bytes());
  std::vector<float> scores(vocabulary->size());
  for (size_t rank = 0; rank < scores.size(); ++rank) scores[rank] = -static_cast<float>(rank);
  spec.model = bpe_from_scores(vocabulary, scores, {.whole_words = true});

  read_token_roles(checkpoint, spec);
  return spec;
}

}  // namespace bitmill
