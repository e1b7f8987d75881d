// Plain text is given out at once. From what may be the start of a call, text is held until a reader can decide.
#include "text/reply/parser.h"

#include <algorithm>
#include <utility>

namespace bitmill {

using namespace reply;

namespace {

constexpr size_t kClosersTried = 16;             // in one call, before its growth alone decides when it is read again
constexpr size_t kMostReread = size_t{4} << 20;  // only a reply that is made to be slow gets there

size_t leading_space(std::string_view text) { return std::min(text.find_first_not_of(kSpace), text.size()); }

}  // namespace

void ReplyParser::Trimmed::append(std::string_view text, std::string& out) {
  if (!started) text.remove_prefix(leading_space(text));
  const size_t length = text.find_last_not_of(kSpace) + 1;
  if (length > 0) out.append(std::exchange(space, {})).append(text.substr(0, length));
  space += text.substr(length);
  started |= length > 0;
}

ReplyParser::ReplyParser(const ReplyFormat& format)
    : format_(&format), first_(!format.raw && !format.continues), stops_(format.stops), content_{.started = true} {
  if (format.raw) return;
  list_markers();
  if (!format.reasoning_end.empty()) begin_reasoning(format.reasoning_end);
  (in_reasoning() ? reasoning_.started : answered_) = format.continues;
  before_header_ = !in_reasoning() && !format.continues;
}

/// Of two that start at the same place, the first in its list counts.
void ReplyParser::list_markers() {
  in_reasoning_ = {{{}, Meaning::closer}};  // `begin_reasoning` fills it in
  if (format_->calls == CallForm::gemma4) {
    // Gemma opens its channel again in mid-reply, and leaves out or repeats any part of the markers.
    const auto [open, close] = kGemmaThought;
    in_answer_ = {{open, Meaning::reasoning, false, close},
                  {kGemmaChannel, Meaning::stray},
                  {close, Meaning::stray},
                  {"thought\n", Meaning::reasoning, true, close}};
    in_reasoning_.insert(in_reasoning_.end(), {{open, Meaning::stray}, {kGemmaChannel, Meaning::stray}});
  }
  for (const auto& [open, close] : kReasoning) {
    in_answer_.insert(in_answer_.end(), {{open, Meaning::reasoning, true, close}, {close, Meaning::stray, true}});
    in_reasoning_.push_back({open, Meaning::stray, true});
  }
  if (format_->tools.empty() || format_->calls == CallForm::none) return;
  const auto [open, close] = call_markers(format_->calls);
  std::vector<Marker> calls = {{open, Meaning::call}};
  for (const auto& [text, only_first] : bare_openings(format_->calls)) {
    calls.push_back({text, Meaning::call, only_first});
  }
  in_reasoning_.insert(in_reasoning_.end(), calls.begin(), calls.end());
  in_answer_.insert(in_answer_.end(), calls.begin(), calls.end());
  in_answer_.push_back({"```", Meaning::fence});
  if (!close.empty()) in_answer_.push_back({close, Meaning::closer});
}

void ReplyParser::push(std::string_view text, Reply& reply) {
  if (ended()) return;
  held_ += text;
  pushed_ = text.size();
  advance(reply);
}

void ReplyParser::finish(Reply& reply, TextEnd end) {
  end_ = end;
  advance(reply);
  if (ended()) return;
  // A model that ends its turn with the reasoning still open has made the calls in it.
  if (end == TextEnd::ended && !drafted_.empty()) give_calls(std::exchange(drafted_, {}), reply);
  if (!called_ && !in_reasoning()) give_answer(0, reply);
  if (stopped() == nullptr) release_withheld(reply);
  if (!called_) reply.content += std::exchange(content_.space, {});
  lead_.clear();
}

void ReplyParser::advance(Reply& reply) {
  const auto read = [&] {
    if (format_->has_messages()) return read_message(reply);
    return in_reasoning() ? read_reasoning(reply) : read_answer(reply);
  };
  while (!ended() && read()) {
  }
  held_.erase(0, read_);
  dropped_ += std::exchange(read_, 0);
}

bool ReplyParser::read_reasoning(Reply& reply) {
  if (!reasoning_.started) consume(leading_space(unread()));
  const auto [offset, marker] = find_marker(in_reasoning_, !reasoning_.started);
  if (offset > 0) {
    reasoning_.append(consume(offset), reply.reasoning);
  } else if (marker == nullptr) {
    return false;
  } else if (marker->meaning == Meaning::call) {
    return read_draft(reply);
  } else {
    consume(marker->text.size());
    if (marker->meaning == Meaning::closer) end_reasoning();
  }
  return true;
}

/// Calls that run to the end of the turn leave the reasoning. Any others stay in its text, and are remembered.
bool ReplyParser::read_draft(Reply& reply) {
  if (position() >= draft_end_ && !reasoning_ends_ahead() && may_reread(reread_in_reasoning_)) {
    if (!worth_reading()) return false;
    Cursor cursor(unread(), end_);
    std::vector<ToolCall> calls;
    size_t length = 0;
    bool last = false;
    for (Setting setting = Setting::prose; cursor.ok() && !last;) {
      const CallReading reading = read_call(cursor, *format_, setting);
      calls.insert(calls.end(), reading.calls.begin(), reading.calls.end());
      if (cursor.ok()) length = cursor.position();
      last = cursor.at_end_of_turn();
      setting = reading.open ? Setting::block : Setting::start;
    }
    if (cursor.starved()) return false;
    reread_in_reasoning_ += cursor.reach() - length;
    draft_end_ = position() + (cursor.met_end() ? unread().size() : length);
    if (!calls.empty()) drafted_ = std::move(calls);
    if (last) return !consume(unread().size()).empty();
  }
  reasoning_.append(consume(1), reply.reasoning);
  return true;
}

bool ReplyParser::reasoning_ends_ahead() {
  const size_t found = unread().find(reasoning_end_, std::max(searched_, position()) - position());
  searched_ = position() + (found != kNowhere ? found : unread().size() - partial_match(unread(), reasoning_end_));
  return found != kNowhere;
}

void ReplyParser::begin_reasoning(std::string_view close) {
  reasoning_end_ = in_reasoning_.front().text = close;
  searched_ = 0;
}

void ReplyParser::end_reasoning() {
  reasoning_end_ = {};
  if (reasoning_.started) reasoning_ = {.space = "\n"};  // before any further reasoning
  drafted_.clear();
  draft_end_ = reread_in_reasoning_ = 0;
  reasoned_ = first_ = true;
}

bool ReplyParser::read_answer(Reply& reply) {
  if (first_) lead_ += consume(leading_space(unread()));
  if (first_ && in_block_ && unread().starts_with('{')) return read_answer_call("{", reply);
  const auto [offset, marker] = find_marker(in_answer_, first_);
  if (offset > 0) give_answer(offset, reply);
  if (offset > 0 || marker == nullptr) return offset > 0;

  const size_t length = marker->text.size();
  if (marker->meaning == Meaning::call) return read_answer_call(marker->text, reply);
  if (marker->meaning == Meaning::fence || (marker->meaning == Meaning::closer && !after_call_)) {
    in_fence_ ^= marker->meaning == Meaning::fence;
    give_answer(length, reply);
    return true;
  }
  if (marker->meaning == Meaning::reasoning) {
    release_withheld(reply);
    begin_reasoning(marker->close);
  }
  consume(length);
  if (!answered_) lead_.clear();
  reasoned_ = true;
  in_block_ = false;
  return true;
}

bool ReplyParser::read_answer_call(std::string_view opening, Reply& reply) {
  size_t length = opening.size();
  if (may_reread(reread_in_answer_)) {
    if (!worth_reading()) return false;
    Cursor cursor(unread(), end_);
    const Setting in_text = in_fence_ ? Setting::fence : Setting::prose;
    CallReading reading = read_call(cursor, *format_, in_block_ ? Setting::block : first_ ? Setting::start : in_text);
    if (cursor.starved()) return false;
    reread_in_answer_ += cursor.reach() - (cursor.ok() ? cursor.position() : 0);
    if (cursor.ok()) {
      give_calls(std::move(reading.calls), reply);
      consume(cursor.position());
      in_block_ = reading.open;
      return true;
    }
    // What looks like a call within an unfinished one is only that one's text.
    if (cursor.met_end()) length = unread().size();
  }
  const bool marked = opening == call_markers(format_->calls).open;
  after_call_ &= !marked;
  if (marked && format_->calls == CallForm::llama3) length -= consume(opening.size()).size();
  if (length > 0) give_answer(length, reply);
  return true;
}

ReplyParser::Found ReplyParser::find_marker(const std::vector<Marker>& markers, bool first) const {
  const std::string_view text = unread();
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const std::string_view rest = text.substr(offset);
    for (const Marker& marker : markers) {
      if (marker.text[0] != rest[0] || (marker.only_first && (!first || offset > 0))) continue;
      if (rest.starts_with(marker.text)) return {offset, &marker};
      if (end_ == TextEnd::not_yet && marker.text.starts_with(rest)) return {offset, nullptr};
    }
  }
  return {text.size(), nullptr};
}

/// A reader starts afresh each time, so an unfinished call is read again only when a closing marker has arrived or it
/// has grown by an eighth. That changes when it is given, never what is.
bool ReplyParser::worth_reading() {
  const std::string_view text = unread();
  const std::string_view close = call_markers(format_->calls).close;
  const size_t news = text.size() - std::min(text.size(), pushed_ + close.size() - 1);
  const bool worth = end_ != TextEnd::not_yet || text.size() >= next_attempt_ ||
                     (!close.empty() && text.find(close, news) != kNowhere && closers_tried_++ < kClosersTried);
  if (worth) next_attempt_ = text.size() + text.size() / 8 + 1;
  return worth;
}

bool ReplyParser::may_reread(size_t reread) const { return reread <= kMostReread + 4 * position(); }

std::string_view ReplyParser::consume(size_t length) {
  const std::string_view text = unread().substr(0, length);
  read_ += length;
  if (length > 0) next_attempt_ = closers_tried_ = 0;
  return text;
}

void ReplyParser::give_answer(size_t length, Reply& reply) {
  std::string text = std::exchange(lead_, {});
  if (!answered_ && (called_ || reasoned_)) text.clear();
  text += consume(length);
  const std::string passed = stops_.push(text);
  withheld_ = withheld_ + text.size() - passed.size();
  give_content(passed, reply);
  if (stopped() != nullptr) reply.content += std::exchange(content_.space, {});
  answered_ = true;
  first_ = in_block_ = false;
}

/// A stop string does not reach across a call or reasoning.
void ReplyParser::release_withheld(Reply& reply) {
  give_content(stops_.finish(), reply);
  withheld_ = 0;
}

void ReplyParser::give_content(std::string_view text, Reply& reply) {
  if (format_->tools.empty()) {
    reply.content += text;
  } else {
    content_.append(text, reply.content);
  }
}

void ReplyParser::give_calls(std::vector<ToolCall> calls, Reply& reply) {
  release_withheld(reply);
  content_.space.clear();
  lead_.clear();
  if (format_->single_call) calls.resize(1);
  std::ranges::move(calls, std::back_inserter(reply.calls));
  called_ = after_call_ = first_ = true;
  in_fence_ = false;
}

}  // namespace bitmill
