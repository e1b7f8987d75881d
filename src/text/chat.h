// A conversation to a prompt, through the model's own chat template.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "text/marked_text.h"

namespace bitmill {

class Checkpoint;

struct ChatMessage {
  std::string role;  // "system", "user" or "assistant"
  std::string content;
};

/// Immutable, cheap to copy, and safe to share between threads. It keeps no reference to the checkpoint.
///
/// A prompt's text is `prompt.str()`, and its ids are `tokenizer.encode_prompt(prompt)`: there, text from the
/// messages never becomes a control token, and a model that wants a BOS gets one, whoever writes it.
class ChatTemplate {
 public:
  /// Whether the checkpoint has a template. Base models have none.
  static bool present_in(const Checkpoint& checkpoint);

  /// The checkpoint's own template. Throws `unsupported` if it has none.
  explicit ChatTemplate(const Checkpoint& checkpoint);
  /// Another template, given as Jinja source, with the checkpoint's BOS and EOS.
  ChatTemplate(const Checkpoint& checkpoint, std::string_view source);

  /// Both add the generation prompt, and throw `invalid_argument` for a conversation that the template rejects.
  [[nodiscard]] MarkedText render(std::span<const ChatMessage> messages) const;
  /// From the JSON of an OpenAI chat request: `messages`, `tools` and `chat_template_kwargs`.
  [[nodiscard]] MarkedText render_request(std::string_view request) const;

  /// The Jinja that renders a request with tools, or one without. It shows what the model has been taught.
  [[nodiscard]] const std::string& source(bool with_tools) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace bitmill
