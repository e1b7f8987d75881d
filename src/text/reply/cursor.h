// A place in a text that may still be growing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace bitmill {

enum class TextEnd {
  not_yet,
  ended,    // the model ended its turn
  cut_off,  // by a limit, so what is unfinished must not be completed
};

namespace reply {

constexpr std::string_view kSpace = " \t\r\n";
constexpr size_t kNowhere = std::string_view::npos;

/// A reader's result counts only if it never asked what lies past the end of a growing text. It is then the same
/// however much had arrived, which is why a streamed reply and a whole one agree. After the first such question, or the
/// first thing out of place, the cursor stays where it is and finds nothing, so readers need not check at every step.
class Cursor {
 public:
  Cursor(std::string_view text, TextEnd end) : text_(text), end_(end) {}

  [[nodiscard]] bool ok() const { return !starved() && !failed_; }
  /// Whether an answer has depended on where the text ends.
  [[nodiscard]] bool met_end() const { return met_end_; }
  /// More text is needed to decide.
  [[nodiscard]] bool starved() const { return met_end_ && end_ == TextEnd::not_yet; }
  [[nodiscard]] size_t position() const { return at_; }
  /// The furthest that it has been.
  [[nodiscard]] size_t reach() const { return std::max(reach_, at_); }
  [[nodiscard]] std::string_view between(size_t begin, size_t end) const { return text_.substr(begin, end - begin); }

  void insist(bool holds) { failed_ |= ok() && !holds; }

  void move_to(size_t position) {
    reach_ = reach();
    if (ok()) at_ = position;
  }

  bool at_end() {
    met_end_ |= ok() && at_ == text_.size();
    return !ok() || at_ == text_.size();
  }

  /// Whether only white space is left of a turn that the model has ended.
  bool at_end_of_turn() {
    const size_t start = at_;
    skip(kSpace);
    const bool ended = at_end() && ok() && end_ == TextEnd::ended;
    move_to(start);
    return ended;
  }

  /// NUL at the end.
  char peek() { return at_end() ? '\0' : text_[at_]; }

  char next() {
    insist(!at_end());
    return ok() ? text_[at_++] : '\0';
  }

  /// Steps over `word` if it stands right here.
  bool take_here(std::string_view word) {
    const std::string_view rest = text_.substr(at_, word.size());
    met_end_ |= ok() && rest.size() < word.size() && word.starts_with(rest);
    if (!ok() || rest != word) return false;
    at_ += word.size();
    return true;
  }

  /// Steps over white space and `word`, or over nothing.
  bool take(std::string_view word) {
    const size_t start = at_;
    skip(kSpace);
    if (take_here(word)) return true;
    move_to(start);
    return false;
  }

  /// Whether `take` would.
  bool sees(std::string_view word) {
    const size_t start = at_;
    const bool seen = take(word);
    move_to(start);
    return seen;
  }

  /// Both return what they step over.
  std::string_view skip(std::string_view characters) {
    return ok() ? step_to(text_.find_first_not_of(characters, at_)) : std::string_view();
  }
  std::string_view skip_to_any(std::string_view characters) {
    return ok() ? step_to(text_.find_first_of(characters, at_)) : std::string_view();
  }

 private:
  std::string_view step_to(size_t position) {
    const size_t start = at_;
    at_ = std::min(position, text_.size());
    at_end();
    return between(start, at_);
  }

  std::string_view text_;
  TextEnd end_;
  size_t at_ = 0;
  size_t reach_ = 0;
  bool met_end_ = false;
  bool failed_ = false;
};

}  // namespace reply
}  // namespace bitmill
