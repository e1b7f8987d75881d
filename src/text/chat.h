// Turns a conversation into a model's prompt, with the checkpoint's Jinja template.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/conversation.h"
#include "text/marked_text.h"

namespace bitmill {

class Checkpoint;

/// The bytes of a prompt that stand for an image.
struct ImagePlace {
  size_t image = 0;  // counted through the conversation
  size_t begin = 0;
  size_t end = 0;
};

struct ChatPrompt {
  MarkedText text;                 // for `Tokenizer::encode_prompt`: what came from the conversation is marked
  bool continues = false;          // it ends within the assistant's last message
  bool taught_tools = false;       // the template knows no tools, so the prompt explains them, in the form of Hermes
  std::vector<ImagePlace> images;  // in order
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
  /// Images need `placeholder`: what the templates of the model's family write for one.
  [[nodiscard]] ChatPrompt render(const Conversation& conversation, std::string_view placeholder = {}) const;
  /// Throws if it would lose even a single question.
  void require_useful() const;

  /// The Jinja that renders a conversation with tools, or one without. It shows what the model has been taught.
  [[nodiscard]] const std::string& source(bool with_tools) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace bitmill
