// Splits what a chat model writes into its reasoning, its answer and its calls to tools, as the text arrives.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/format.h"
#include "text/reply/messages.h"
#include "text/reply/stop_strings.h"
#include "text/reply/tool_call.h"

namespace bitmill {

/// How the text is split changes nothing, and the time is linear in its length. White space around reasoning and before
/// a call is dropped. A call is given when it is whole; one that cannot be read stays in the text, markers and all.
class ReplyParser {
 public:
  /// The format outlives the parser.
  explicit ReplyParser(const ReplyFormat& format);

  /// Both append to `reply` what has become certain.
  void push(std::string_view text, Reply& reply);
  void finish(Reply& reply, TextEnd end);

  [[nodiscard]] bool in_reasoning() const { return !reasoning_end_.empty(); }
  [[nodiscard]] bool has_called() const { return called_; }
  /// The stop string that has ended the answer, or null.
  [[nodiscard]] const std::string* stopped() const { return stops_.matched(); }
  /// Whether it ignores any further text.
  [[nodiscard]] bool ended() const { return stopped() != nullptr || (called_ && format_->single_call); }
  /// How many of the bytes pushed are known to lie before any stop string.
  [[nodiscard]] size_t settled() const { return position() - lead_.size() - withheld_; }

 private:
  enum class Meaning { reasoning, stray, closer, fence, call };
  struct Marker {
    std::string_view text;
    Meaning meaning;
    bool only_first = false;  // only where no text precedes it in its part of the reply
    std::string_view close;   // of reasoning
  };
  struct Found {
    size_t offset;         // the text before it is no marker, nor the start of one
    const Marker* marker;  // the one that stands there, if that is certain
  };

  /// Text that is given out without the white space at its end.
  struct Trimmed {
    void append(std::string_view text, std::string& out);
    std::string space;     // held back until more text comes
    bool started = false;  // until then white space is dropped
  };

  void list_markers();
  void advance(Reply& reply);
  // Each returns whether it has moved on.
  bool read_reasoning(Reply& reply);
  bool read_draft(Reply& reply);
  bool read_answer(Reply& reply);
  bool read_answer_call(std::string_view opening, Reply& reply);
  bool read_message(Reply& reply);
  bool read_header();
  bool read_message_call(Reply& reply);

  void end_message(size_t marker_length, Reply& reply);
  void begin_reasoning(std::string_view close);
  void end_reasoning();
  bool reasoning_ends_ahead();
  bool worth_reading();
  [[nodiscard]] bool may_reread(size_t reread) const;
  [[nodiscard]] Found find_marker(const std::vector<Marker>& markers, bool first) const;

  [[nodiscard]] size_t position() const { return dropped_ + read_; }
  [[nodiscard]] std::string_view unread() const { return std::string_view(held_).substr(read_); }
  std::string_view consume(size_t length);
  void give_answer(size_t length, Reply& reply);
  void release_withheld(Reply& reply);
  void give_content(std::string_view text, Reply& reply);
  void give_calls(std::vector<ToolCall> calls, Reply& reply);

  const ReplyFormat* format_;
  std::vector<Marker> in_answer_;
  std::vector<Marker> in_reasoning_;

  std::string held_;
  size_t read_ = 0;     // of `held_`
  size_t dropped_ = 0;  // the bytes that came before `held_`
  size_t pushed_ = 0;   // the size of the last piece
  TextEnd end_ = TextEnd::not_yet;

  // The reasoning.
  std::string_view reasoning_end_;  // empty in the answer
  Trimmed reasoning_;
  size_t searched_ = 0;            // `reasoning_end_` does not start before this position
  std::vector<ToolCall> drafted_;  // the last calls within it
  size_t draft_end_ = 0;           // their end

  // The answer.
  bool first_;        // nothing but white space has come since the start, the reasoning or a call
  std::string lead_;  // that white space
  StopStrings stops_;
  size_t withheld_ = 0;  // by `stops_`
  Trimmed content_;
  bool reasoned_ = false;
  bool answered_ = false;
  bool called_ = false;
  bool after_call_ = false;  // with no malformed one since, so a closing marker is one too many
  bool in_block_ = false;
  bool in_fence_ = false;

  // A reply of messages.
  bool before_header_ = false;
  reply::MessageHeader header_;  // of the present one

  // What keeps the time linear.
  size_t next_attempt_ = 0;  // the size at which an unfinished call is read again
  size_t closers_tried_ = 0;
  size_t reread_in_reasoning_ = 0;  // bytes that readers have gone over in vain
  size_t reread_in_answer_ = 0;
};

}  // namespace bitmill
