// The part of the parser for replies that are a series of messages. A header decides what its body is, and a call is
// held, header and all, until its message ends.
#include <algorithm>
#include <utility>

#include "text/reply/parser.h"

namespace bitmill {

using namespace reply;

namespace {

constexpr size_t kLongestHeader = 512;

}  // namespace

bool ReplyParser::read_message(Reply& reply) {
  if (before_header_) return read_header();
  if (!header_.tool.empty()) return read_message_call(reply);
  const MessageEnd end = find_message_end(unread(), 0, end_);
  if (in_reasoning()) {
    reasoning_.append(consume(end.offset), reply.reasoning);
  } else if (end.offset > 0) {
    give_answer(end.offset, reply);
  }
  if (!end.found && (end_ == TextEnd::not_yet || ended())) return false;
  end_message(end.length, reply);
  return true;
}

bool ReplyParser::read_header() {
  if (unread().empty()) return false;
  Cursor cursor(unread().substr(0, kLongestHeader), unread().size() < kLongestHeader ? end_ : TextEnd::cut_off);
  header_ = read_message_header(cursor);
  if (cursor.starved()) return false;
  before_header_ = false;
  if (answered_) lead_ = "\n\n";
  consume(header_.tool.empty() ? header_.end : header_.first);
  if (header_.is_reasoning) begin_reasoning(message_syntax(format_->calls).end);
  return true;
}

bool ReplyParser::read_message_call(Reply& reply) {
  const size_t body = header_.end - header_.first;
  const MessageEnd end = find_message_end(unread(), std::max(searched_, position() + body) - position(), end_);
  searched_ = position() + end.offset;
  if (!end.found && end_ == TextEnd::not_yet) return false;
  const Cursor cursor(unread().substr(body, end.offset - body), end.found ? TextEnd::ended : end_);
  if (std::vector<ToolCall> calls = read_message_calls(cursor, header_.tool, *format_); !calls.empty()) {
    give_calls(std::move(calls), reply);
    consume(end.offset);
  } else if (in_reasoning()) {
    reasoning_.append(consume(end.offset), reply.reasoning);
  } else {
    give_answer(end.offset, reply);
  }
  end_message(end.length, reply);
  return true;
}

void ReplyParser::end_message(size_t marker_length, Reply& reply) {
  if (stopped() != nullptr) return;
  release_withheld(reply);
  if (in_reasoning()) end_reasoning();
  consume(marker_length);
  lead_.clear();
  before_header_ = true;
}

}  // namespace bitmill
