// Text to token ids and back, as a checkpoint's own tokenizer does it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"

namespace bitmill {

class Checkpoint;
struct TokenizerSpec;

struct EncodeOptions {
  bool add_special = true;    // add what the model wants around a text: BOS, EOS, CLS, SEP
  bool parse_special = true;  // read the text of a control token as that token
};

/// The tokens that a model wants around a text, or around a pair of texts.
struct TextFrame {
  std::vector<int32_t> before;
  std::vector<int32_t> between;
  std::vector<int32_t> after;
  std::optional<size_t> second_type;  // if set, the tokens from this one of `between` on are of BERT's type 1

  [[nodiscard]] int64_t size() const { return std::ssize(before) + std::ssize(between) + std::ssize(after); }
  bool operator==(const TextFrame&) const = default;
};

/// Immutable, cheap to copy, and safe to share between threads. It keeps no reference to the checkpoint.
class Tokenizer {
 public:
  /// Throws `bad_file` if the checkpoint has no tokenizer, and `unsupported`, by name, for a part that is not known.
  explicit Tokenizer(const Checkpoint& checkpoint);
  explicit Tokenizer(TokenizerSpec spec);

  /// Invalid UTF-8 is read as U+FFFD.
  [[nodiscard]] std::vector<int32_t> encode(std::string_view text, EncodeOptions options = {}) const;
  /// For a rendered chat prompt: finds control tokens and other markers only outside the marks, and adds only a BOS
  /// that is missing, if it is the prompt's start.
  [[nodiscard]] std::vector<int32_t> encode_prompt(const MarkedText& prompt, bool is_start = true) const;
  /// What `add_special` adds.
  [[nodiscard]] TextFrame frame() const;
  [[nodiscard]] const std::optional<TextFrame>& pair_frame() const;
  /// A whole text, without its control tokens.
  [[nodiscard]] std::string decode(std::span<const int32_t> ids) const;

  /// One more than the highest id. A model may have more embedding rows than this.
  [[nodiscard]] int32_t vocab_size() const;
  /// The ids that end an answer, sorted: those that any of the files lists, and those with a well-known name.
  [[nodiscard]] std::span<const int32_t> end_tokens() const;
  [[nodiscard]] bool is_control(int32_t id) const;
  /// The bytes that a token stands for, which need not be whole characters. Throws for an id out of range.
  [[nodiscard]] std::string_view piece(int32_t id) const;

 private:
  friend class StreamDecoder;
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

struct DecodeOptions {
  bool show_control = false;  // give the text of control tokens too
  bool starts_text = false;   // drop the space that the tokenizer puts before a text; false continues a prompt
};

/// Turns tokens into valid UTF-8, one token at a time.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, DecodeOptions options = {});

  /// The text that this token completes. An unfinished character is held back; an invalid byte gives U+FFFD.
  std::string push(int32_t id);
  /// U+FFFD if a character is still unfinished, else nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  DecodeOptions options_;
  std::string held_;
};

}  // namespace bitmill
