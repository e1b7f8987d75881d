// Turns a conversation into a model's prompt, with the checkpoint's Jinja template.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "bitmill/conversation.h"
#include "text/marked_text.h"

namespace bitmill {

class Checkpoint;

struct ChatPrompt {
  MarkedText text;            // for `Tokenizer::encode_prompt`: what came from the conversation is marked
  bool continues = false;     // it ends within the assistant's last message
  bool taught_tools = false;  // the template knows no tools, so the prompt explains them, in the form of Hermes
};

/// Immutable, cheap to copy, and safe to share between threads. It keeps no reference to the checkpoint.
class ChatTemplate {
 public:
  /// Whether the checkpoint has a template. Base models have none.
  static bool present_in(const Checkpoint& checkpoint);

  /// The checkpoint's own template. Throws `unsupported` if it has none.
  explicit ChatTemplate(const Checkpoint& checkpoint);
  /// Another template, given as Jinja source, with the checkpoint's BOS and EOS.
  ChatTemplate(const Checkpoint& checkpoint, std::string_view source);

  /// Throws `invalid_argument` for a conversation that the template rejects, or a part of which it would lose.
  [[nodiscard]] ChatPrompt render(const Conversation& conversation) const;
  /// Throws if it would lose even a single question.
  void require_useful() const;

  /// The Jinja that renders a conversation with tools, or one without. It shows what the model has been taught.
  [[nodiscard]] const std::string& source(bool with_tools) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace bitmill
