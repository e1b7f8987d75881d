// The conversation of `bitmill run`, with each answer printed as it comes.
#pragma once

#include <string>

#include "bitmill/model.h"

namespace bitmill::cli {

/// The answer goes to standard output; its reasoning and its speed go to standard error.
class Chat {
 public:
  /// `start` has the tools, the settings and any system message. With `raw`, each text is continued as it is.
  Chat(Model& model, Conversation start, GenerateOptions options, bool raw);

  /// While a call of the last answer has no result, the text is that result.
  void say(const std::string& text);
  /// The file's bytes go before the next text.
  void attach(std::string file);
  /// Whether any wait for the next text. That takes them even if it fails, since they may be the cause.
  [[nodiscard]] bool has_images() const { return !attached_.empty(); }
  /// Forgets all but the system message.
  void clear();
  /// Empty text removes it.
  void set_system(const std::string& text);

 private:
  [[nodiscard]] Message next_message(const std::string& text) const;
  int64_t drop_old_turns(Conversation& conversation) const;
  bool show(const Reply& part);
  void finish(const Generation& result);

  Model* model_;
  Conversation conversation_;
  GenerateOptions options_;
  bool raw_;
  std::vector<ToolCall> unanswered_;
  std::vector<Image> attached_;
  bool line_open_ = false;
  bool reasoning_ = false;
};

}  // namespace bitmill::cli
