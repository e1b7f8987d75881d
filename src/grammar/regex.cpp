#include "grammar/regex.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace bitmill::grammar {
namespace {

/// Takes the anchors off each of the outermost alternatives, and measures them.
class Scanner {
 public:
  Scanner(std::string_view source, std::string_view what, bool in_json)
      : source_(source), what_(what), in_json_(in_json) {}

  std::string rule(Rules& rules) && {
    check_size(std::ssize(source_));
    if (take("(?i)")) result_ = "(?i)";
    read_alternative();
    while (take("|")) {
      result_ += '|';
      read_alternative();
    }
    return rules.add(fmt::format("Regex({}, json_string={}, flags=\"u\")", literal(result_), in_json_), size_.total());
  }

 private:
  [[noreturn]] void refuse(std::string_view construct) const {
    fail(ErrorKind::invalid_argument, "{} cannot be enforced: it has {}", what_, construct);
  }

  bool take(std::string_view word) {
    if (!source_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  [[nodiscard]] bool at_end_of_alternative() const {
    return at_ == source_.size() || (source_[at_] == '|' && !size_.in_group());
  }

  void read_alternative() {
    if (!take("^") && !take("\\A")) add_anything();
    bool anchored = false;
    while (!anchored && !at_end_of_alternative()) {
      anchored = take("$") || take("\\z") || take("\\Z");
      const size_t start = at_;
      if (!anchored) read_element();
      result_ += source_.substr(start, at_ - start);
    }
    if (!at_end_of_alternative()) refuse("an anchor in its middle");
    if (!anchored) add_anything();
  }

  void add_anything() {
    if (!in_json_) return;
    result_ += ".*";
    size_.add(kAnyCharacterSize);
  }

  void read_element() {
    if (take("(?=") || take("(?!") || take("(?<=") || take("(?<!")) refuse("a lookahead or lookbehind");
    if (in_json_ && (take("\"") || take("\\\"") || take("\\\\") || take("\\n") || take("\\t"))) {
      refuse("a character that JSON escapes");
    }
    const size_t start = at_;
    switch (source_[at_++]) {
      case '^': refuse("an anchor in its middle");
      case '(': return size_.open_group();
      case ')': return size_.close_group();
      case '{':
        size_.repeat(source_.substr(start));
        at_ = std::min(source_.find_first_not_of("0123456789, ", at_), source_.size());
        take("}");
        return;
      case '*':
      case '+':
      case '?': return;
      case '.': return size_.add(kAnyCharacterSize);
      case '\\': return size_.add(read_escape());
      case '[':
        while (at_ < source_.size() && !take("]")) {
          if (source_[at_++] == '\\') read_escape();
        }
        return size_.add(size_of_class(source_.substr(start, at_ - start)));
      default: size_.add(1);
    }
  }

  /// Returns its size.
  int64_t read_escape() {
    if (at_ == source_.size()) refuse("a backslash at its end");
    const char letter = source_[at_++];
    if (letter == 'D' || letter == 'W' || letter == 'S') return kAnyCharacterSize;
    if (letter == 'w') return kLetterSize;
    const bool known = std::string_view("dsnrtfvxu0").find(letter) != std::string_view::npos;
    if (!known && std::isalnum(static_cast<uint8_t>(letter)) != 0) refuse(fmt::format("the escape \\{}", letter));
    return 1;
  }

  std::string_view source_;
  std::string_view what_;
  bool in_json_;
  size_t at_ = 0;
  std::string result_;
  UnrolledSize size_;
};

}  // namespace

std::string regex_rule(Rules& rules, std::string_view regex) {
  return Scanner(regex, "the regular expression", /*in_json=*/false).rule(rules);
}

std::string pattern_rule(Rules& rules, std::string_view pattern, std::string_view keyword) {
  return Scanner(pattern, fmt::format("the schema's `{}`", keyword), /*in_json=*/true).rule(rules);
}

}  // namespace bitmill::grammar
