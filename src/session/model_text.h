// The side of a checkpoint that needs no weights: how text and conversations become its prompts.
#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/compiler.h"
#include "io/checkpoint.h"
#include "io/generation_config.h"
#include "text/chat.h"
#include "text/reply/parser.h"
#include "text/tokenizer.h"

namespace bitmill {

struct Prompt {
  std::vector<int32_t> tokens;
  ReplyFormat format{.raw = true};               // of what the model will write after it
  std::optional<int64_t> stable_tokens;          // as in `Request`
  bool taught_tools = false;                     // as in `ChatPrompt`
  std::vector<std::vector<int64_t>> image_rows;  // for each image, where the rows of each of its views start
};

/// What stands for a conversation's images in its prompt.
struct ImageMarkup {
  /// Text, and then rows that the vision tower fills.
  struct Piece {
    std::string text;
    int64_t rows = 0;
  };

  std::string placeholder;  // as in `ChatTemplate::render`
  int32_t row_token = 0;
  std::vector<std::vector<Piece>> images;
};

/// For any thread. A part that is missing or bad is an error only for the calls that need it.
class ModelText {
 public:
  /// The checkpoint outlives it. Empty `template_source` stands for the checkpoint's own.
  ModelText(const Checkpoint& checkpoint, const std::string& template_source);

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_.get(); }
  [[nodiscard]] const GenerationConfig& generation() const { return generation_.get(); }
  [[nodiscard]] const GrammarCompiler& grammars() const { return grammars_.get(); }
  [[nodiscard]] bool has_chat() const { return has_chat_.get(); }
  [[nodiscard]] const ChatTemplate& chat() const { return chat_.get(); }
  /// Reads every part now, and throws for one that is bad.
  void require_sound() const;

  /// Throws for text that is not UTF-8.
  [[nodiscard]] std::vector<int32_t> encode(std::string_view text, EncodeOptions options = {}) const;
  /// The token that this is the whole text of.
  [[nodiscard]] std::optional<int32_t> token_of(std::string_view text) const;
  [[nodiscard]] Prompt prompt(const Conversation& conversation, const ImageMarkup& markup = {}) const;

 private:
  // Each holds its result, or its error.
  std::shared_future<Tokenizer> tokenizer_;
  std::shared_future<bool> has_chat_;
  std::shared_future<ChatTemplate> chat_;
  std::shared_future<GenerationConfig> generation_;
  std::shared_future<GrammarCompiler> grammars_;
};

}  // namespace bitmill
