// Splits what a chat model writes into its reasoning, its answer and its calls to tools, as the text arrives.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/reply/tool_call.h"

namespace bitmill {

struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool operator==(const Reply&) const = default;
};

struct ReplyFormat {
  std::string_view reasoning_end;  // if the prompt has opened the reasoning, the marker that will close it
  CallForm calls = CallForm::none;
  std::vector<Tool> tools;
  bool single_call = false;  // the first call ends the reply

  /// Whether the parser must be shown a control token with this text.
  [[nodiscard]] bool has_marker(std::string_view text) const;
};

/// For `ReplyFormat::reasoning_end`.
std::string_view reasoning_end_after(const MarkedText& prompt);
/// The form that a chat template teaches its model.
CallForm call_form_of(std::string_view template_source);

/// How the text is split changes nothing. Reasoning counts only at the start, and white space around it and before a
/// call is dropped. A call is given when it is whole; a malformed one becomes content, markers and all.
class ReplyParser {
 public:
  /// The format outlives the parser.
  explicit ReplyParser(const ReplyFormat& format);

  /// Both append to `reply` what has become certain.
  void push(std::string_view text, Reply& reply);
  void finish(Reply& reply);
  [[nodiscard]] bool has_called() const { return called_; }
  /// Whether it ignores any further text.
  [[nodiscard]] bool ended() const { return called_ && format_->single_call; }

 private:
  enum class State { start, reasoning, content, marked_call, bare_call };

  void advance(Reply& reply);
  // Each returns whether it has moved on to another part of the reply.
  bool read_start();
  bool read_reasoning(Reply& reply);
  bool read_content(Reply& reply);
  bool read_marked_call(Reply& reply);
  bool read_bare_call(Reply& reply);

  void begin_answer();
  void drop_leading_space();
  [[nodiscard]] size_t settled_before(std::string_view marker) const;
  void give(size_t length, std::string& text);
  bool give_call(size_t begin, size_t end, size_t length, Reply& reply);

  const ReplyFormat* format_;
  State state_;
  std::string_view reasoning_end_;
  std::string held_;
  size_t body_ = 0;      // where a marked call's body starts in `held_`
  size_t searched_ = 0;  // the call does not end before this
  bool trimming_;        // white space that comes next is dropped
  bool answered_ = false;
  bool called_ = false;
  bool finishing_ = false;
};

}  // namespace bitmill
