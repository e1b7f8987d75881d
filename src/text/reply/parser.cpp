// A state machine over the text that has not been given out yet.
#include "text/reply/parser.h"

#include <algorithm>
#include <array>

#include "text/reply/stop_strings.h"

namespace bitmill {
namespace {

constexpr size_t kAbsent = std::string::npos;
constexpr std::string_view kSpace = " \t\r\n";

struct Markers {
  std::string_view open;
  std::string_view close;
};

constexpr std::array kReasoning{Markers{"<think>", "</think>"}, Markers{"<|channel>thought", "<channel|>"}};

Markers call_markers(CallForm form) {
  switch (form) {
    case CallForm::tagged: return {"<tool_call>", "</tool_call>"};
    case CallForm::llama3: return {"<|python_tag|>", ""};
    case CallForm::gemma4: return {"<|tool_call>", "<tool_call|>"};
    default: return {};
  }
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace

bool ReplyFormat::has_marker(std::string_view text) const {
  const auto among = [&](const Markers& markers) { return markers.open.starts_with(text) || markers.close == text; };
  return std::ranges::any_of(kReasoning, among) || among(call_markers(calls)) ||
         (calls == CallForm::gemma4 && text == kGemmaQuote);
}

std::string_view reasoning_end_after(const MarkedText& prompt) {
  const std::string_view text = without_trailing_space(prompt.str());
  for (const auto& [open, close] : kReasoning) {
    if (text.ends_with(open) && !prompt.marked(text.size() - open.size(), text.size())) return close;
  }
  return {};
}

CallForm call_form_of(std::string_view template_source) {
  const auto has = [&](std::string_view word) { return template_source.find(word) != kAbsent; };
  for (const CallForm form : {CallForm::gemma4, CallForm::tagged}) {
    if (has(call_markers(form).open)) return form;
  }
  return has("ipython") && has("\"parameters\"") ? CallForm::llama3 : CallForm::none;
}

ReplyParser::ReplyParser(const ReplyFormat& format)
    : format_(&format),
      state_(format.reasoning_end.empty() ? State::start : State::reasoning),
      reasoning_end_(format.reasoning_end),
      trimming_(state_ == State::reasoning) {}

void ReplyParser::push(std::string_view text, Reply& reply) {
  held_ += text;
  advance(reply);
}

void ReplyParser::finish(Reply& reply) {
  finishing_ = true;
  advance(reply);
}

void ReplyParser::advance(Reply& reply) {
  for (bool moved = true; moved && !ended();) {
    switch (state_) {
      case State::start: moved = read_start(); break;
      case State::reasoning: moved = read_reasoning(reply); break;
      case State::content: moved = read_content(reply); break;
      case State::marked_call: moved = read_marked_call(reply); break;
      case State::bare_call: moved = read_bare_call(reply); break;
    }
  }
}

bool ReplyParser::read_start() {
  const size_t first = std::min(held_.find_first_not_of(kSpace), held_.size());
  const std::string_view text = std::string_view(held_).substr(first);
  for (const auto& [open, close] : kReasoning) {
    if (text.starts_with(open)) {
      held_.erase(0, first + open.size());
      reasoning_end_ = close;
      state_ = State::reasoning;
      trimming_ = true;
      return true;
    }
    if (open.starts_with(text) && !finishing_) return false;
  }
  begin_answer();
  return true;
}

bool ReplyParser::read_reasoning(Reply& reply) {
  drop_leading_space();
  give(settled_before(reasoning_end_), reply.reasoning);
  const size_t at = held_.find(reasoning_end_);
  if (at == kAbsent) return false;
  held_.erase(0, at + reasoning_end_.size());
  trimming_ = true;
  begin_answer();
  return true;
}

bool ReplyParser::read_content(Reply& reply) {
  drop_leading_space();
  const std::string_view open = call_markers(format_->calls).open;
  const bool plain = open.empty() || (finishing_ && !called_ && held_.find(open) == kAbsent);
  give(plain ? held_.size() : settled_before(open), reply.content);
  const size_t at = plain ? kAbsent : held_.find(open);
  if (at == kAbsent) return false;
  if (format_->calls == CallForm::llama3) {
    held_.erase(at, open.size());
    state_ = State::bare_call;
  } else {
    body_ = searched_ = at + open.size();
    state_ = State::marked_call;
  }
  return true;
}

bool ReplyParser::read_marked_call(Reply& reply) {
  const std::string_view close = call_markers(format_->calls).close;
  size_t end = held_.find(close, searched_);
  while (end != kAbsent && ends_within_text(format_->calls, std::string_view(held_).substr(body_, end - body_))) {
    end = held_.find(close, end + 1);
  }
  if (end == kAbsent && !finishing_) {
    searched_ = std::max(body_, held_.size() - partial_match(held_, close));
    return false;
  }
  // Some models end their turn without the closing marker.
  const size_t length = end == kAbsent ? held_.size() : end + close.size();
  if (!give_call(body_, std::min(end, length), length, reply)) give(length, reply.content);
  state_ = State::content;
  return true;
}

bool ReplyParser::read_bare_call(Reply& reply) {
  const size_t first = held_.find_first_not_of(called_ ? " \t\r\n;," : kSpace);
  const bool opens = first != kAbsent && held_[first] == '{';
  const bool may_close = opens && held_.find('}', searched_) != kAbsent;
  const size_t length = may_close ? json_object_length(std::string_view(held_).substr(first)) : 0;
  const bool undecided = length == 0 && (opens || first == kAbsent) && !finishing_;
  searched_ = undecided ? held_.size() : 0;
  if (undecided) return false;
  if (first == kAbsent && called_) held_.clear();
  if (length == 0 || !give_call(first, first + length, first + length, reply)) state_ = State::content;
  return true;
}

void ReplyParser::begin_answer() { state_ = format_->calls == CallForm::llama3 ? State::bare_call : State::content; }

void ReplyParser::drop_leading_space() {
  if (trimming_) held_.erase(0, held_.find_first_not_of(kSpace));
}

/// How much of the held text is neither the marker, nor what may become it, nor white space before those.
size_t ReplyParser::settled_before(std::string_view marker) const {
  size_t end = held_.find(marker);
  if (end == kAbsent) end = held_.size() - (finishing_ ? 0 : partial_match(held_, marker));
  return without_trailing_space(std::string_view(held_).substr(0, end)).size();
}

void ReplyParser::give(size_t length, std::string& text) {
  text.append(held_, 0, length);
  held_.erase(0, length);
  trimming_ &= length == 0;
  answered_ |= length > 0 && state_ != State::reasoning;
}

/// If [begin, end) is a call's body, gives the call in place of the first `length` bytes.
bool ReplyParser::give_call(size_t begin, size_t end, size_t length, Reply& reply) {
  auto call = parse_tool_call(format_->calls, std::string_view(held_).substr(begin, end - begin), format_->tools);
  if (!call) return false;
  reply.calls.push_back(*std::move(call));
  held_.erase(0, length);
  called_ = true;
  trimming_ = !answered_;
  return true;
}

}  // namespace bitmill
