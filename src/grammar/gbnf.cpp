// GBNF has `.` and empty alternatives, which XGrammar lacks. XGrammar has macros and options of rules, whose cost has
// no bound, and which a user's text must therefore not spell.
//
// XGrammar settles a token in advance only within one rule, so under `(a | b)*`, as in any string, it would try the
// whole vocabulary at each step. Such a loop becomes one rule that calls itself: `loop ::= "" | a loop | b loop`.
// A counted one becomes a chain of such rules.
#include "grammar/gbnf.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/strings.h"
#include "grammar/rules.h"

namespace bitmill::grammar {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr int64_t kBytesPerSize = 16;  // white space and long names cost nothing to compile, but are copied too

bool is_name_character(char c) { return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '-' || c == '_'; }

struct Repetition {
  int64_t least = 0;
  int64_t most = -1;  // -1: no limit
  size_t length = 1;  // of its operator
};

/// The one that the text starts with, unless it is too long to write out, or is for XGrammar to refuse.
std::optional<Repetition> repetition_at(std::string_view text) {
  if (text.starts_with('*') || text.starts_with('+')) return Repetition{text[0] == '+' ? 1 : 0};
  if (!text.starts_with('{')) return std::nullopt;
  const size_t close = text.find_first_not_of("0123456789, ", 1);
  if (close == kNowhere || text[close] != '}') return std::nullopt;
  const auto number = [](std::string_view digits) {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return error == std::errc() && end == digits.data() + digits.size() ? value : INT64_MAX;
  };
  const std::string_view inside = text.substr(1, close - 1);
  const size_t comma = inside.find(',');
  const std::string_view second = trimmed(comma == kNowhere ? inside : inside.substr(comma + 1));
  const Repetition found{number(trimmed(inside.substr(0, comma))), second.empty() ? -1 : number(second), close + 1};
  const bool rises = found.most < 0 || found.most >= std::max<int64_t>(found.least, 1);
  return rises && std::max(found.least, found.most) <= kUnrolledRepeats ? std::optional(found) : std::nullopt;
}

class Translator {
 public:
  explicit Translator(std::string_view source) : source_(source), rest_(source) {}

  std::string run() && {
    while (!rest_.empty()) read_element();
    end_rule();
    for (const auto& [name, least, most] : repeated_) define_repetition(name, least, most);
    return result_ + hoisted_ + '\n';
  }

 private:
  using Bounds = std::vector<size_t>;  // where in the result each alternative starts

  [[noreturn]] void refuse(std::string_view problem) const {
    const auto line = 1 + std::ranges::count(source_.substr(0, source_.size() - rest_.size()), '\n');
    fail(ErrorKind::invalid_argument, "the grammar has {} in line {}", problem, line);
  }

  std::string_view take(size_t length) {
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(text.size());
    return text;
  }

  /// XGrammar reports a string or class that is not closed.
  std::string_view take_through(char close) {
    size_t at = 1;
    while (at < rest_.size() && rest_[at] != close && rest_[at] != '\n') at += rest_[at] == '\\' ? 2 : 1;
    return take(at + 1);
  }

  void read_element() {
    const char c = rest_[0];
    if (is_name_character(c)) return read_name();
    if (c == '#') {
      take(rest_.find('\n'));
    } else if (std::isspace(static_cast<uint8_t>(c)) != 0 ||
               (!open_.empty() && std::string_view("*+?}").find(c) != kNowhere)) {
      result_ += take(1);
    } else if (open_.empty() || std::string_view("|()\"[.{").find(c) == kNowhere) {
      refuse(fmt::format("an unexpected `{}`", c));
    } else if (c == '|' || c == '(') {
      c == '|' ? end_alternative() : begin_group();
      result_ += take(1);
      open_.back().push_back(result_.size());
    } else if (c == ')') {
      end_group();
    } else if (c == '{') {
      size_.repeat(rest_);
      result_ += take(rest_.find_first_not_of("0123456789, ", 1));
    } else {
      std::string_view text = c == '.' ? take(1) : take_through(c == '"' ? '"' : ']');
      if (c == '.') text = "[^]";
      size_.add(c == '"' ? std::ssize(text) : size_of_class(text));
      result_.append(" ").append(text);
    }
  }

  void read_name() {
    const bool lower = rest_[0] >= 'a' && rest_[0] <= 'z';  // macros are capitalized
    const auto length = static_cast<size_t>(std::ranges::find_if_not(rest_, is_name_character) - rest_.begin());
    const std::string name = std::string(lower ? "" : "_").append(take(length));
    const size_t next = std::min(rest_.find_first_not_of(" \t"), rest_.size());
    if (!rest_.substr(next).starts_with("::=")) {
      size_.add(1);
      return refer_to(name);
    }
    end_rule();
    result_.append(rule_ = name).append(take(next + 3));
    open_ = {{result_.size()}};
    sizes_[rule_] = -size_.total();
  }

  static std::string name_of_repetition(const std::string& name, int64_t least, int64_t most) {
    return most == 0 ? "" : fmt::format("{}.{}.{}", name, least, most);
  }

  void refer_to(const std::string& name) {
    const std::optional<Repetition> count = repetition_at(rest_);
    result_.append(" ").append(count ? name_of_repetition(name, count->least, count->most) : name);
    if (!count) return;
    take(count->length);
    int64_t least = count->least;
    int64_t most = count->most;
    while (most != 0 && repeated_.emplace(name, least, most).second) {
      size_.add(1);
      least = std::max<int64_t>(least - 1, 0);
      most = std::max<int64_t>(most - 1, -1);
    }
  }

  void define_repetition(const std::string& name, int64_t least, int64_t most) {
    if (const auto size = sizes_.find(name); size != sizes_.end()) size_.add(size->second);
    const std::string rest = name_of_repetition(name, std::max<int64_t>(least - 1, 0), std::max<int64_t>(most - 1, -1));
    const auto rule = alternatives_.find(name);
    std::vector<std::string> choices = rule != alternatives_.end() ? rule->second : std::vector{name};
    for (std::string& choice : choices) choice.append(" ").append(rest);
    if (least == 0) choices.emplace_back("\"\"");
    result_ += fmt::format("\n{} ::= {}", name_of_repetition(name, least, most), any_of(choices));
    check_size(std::ssize(result_) / kBytesPerSize);
  }

  void end_alternative() {
    const size_t start = open_.back().back();
    if (result_.find_first_not_of(" \t\r\n", start) == kNowhere) result_.insert(start, "\"\"");
  }

  std::vector<std::string> end_alternatives() {
    end_alternative();
    const Bounds starts = std::move(open_.back());
    open_.pop_back();
    std::vector<std::string> alternatives;
    for (size_t i = 0; i < starts.size(); ++i) {
      const size_t length = i + 1 < starts.size() ? starts[i + 1] - 1 - starts[i] : kNowhere;
      alternatives.emplace_back(trimmed(std::string_view(result_).substr(starts[i], length)));
    }
    return alternatives;
  }

  void begin_group() {
    size_.open_group();
    open_.emplace_back();
  }

  void end_group() {
    if (open_.size() < 2) refuse("an unexpected `)`");
    size_.close_group();
    const size_t start = open_.back().front() - 1;
    std::vector<std::string> alternatives = end_alternatives();
    result_ += take(1);
    if (!repetition_at(rest_)) return;
    if (rest_.starts_with('{')) size_.repeat(rest_);
    const std::string name = fmt::format("group.{}", alternatives_.size());
    const auto lines = static_cast<size_t>(std::ranges::count(std::string_view(result_).substr(start), '\n'));
    hoisted_ += fmt::format("\n{} ::= {}", name, any_of(alternatives));
    alternatives_[name] = std::move(alternatives);
    result_.replace(start, kNowhere, lines, '\n');
    refer_to(name);
  }

  void end_rule() {
    if (open_.size() > 1) refuse("a `(` that is not closed");
    if (open_.empty()) return;
    alternatives_[rule_] = end_alternatives();
    sizes_[rule_] += size_.total();
  }

  std::string_view source_;
  std::string_view rest_;
  std::string result_;
  std::string rule_;
  std::vector<Bounds> open_;  // the rule, and the groups within it
  std::map<std::string, std::vector<std::string>> alternatives_;
  std::map<std::string, int64_t> sizes_;  // of the rules that the source defines
  std::set<std::tuple<std::string, int64_t, int64_t>> repeated_;
  std::string hoisted_;  // rules for the groups that are looped
  UnrolledSize size_;
};

}  // namespace

std::string ebnf_of_gbnf(std::string_view source) {
  check_size(std::ssize(source));
  return Translator(source).run();
}

}  // namespace bitmill::grammar
