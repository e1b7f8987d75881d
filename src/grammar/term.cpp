// The two notations share their groups, choices, repetitions, classes and escapes, and so one parser.
#include "grammar/term.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <iterator>
#include <map>
#include <optional>

#include "base/error.h"
#include "grammar/rules.h"
#include "text/unicode.h"

namespace bitmill::grammar {
namespace {

constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr std::string_view kShorthands = "dswDSW";
constexpr std::string_view kNameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";

Ranges only(char32_t code) { return {{code, code}}; }
bool is_single(const Ranges& ranges) { return ranges.size() == 1 && ranges[0].first == ranges[0].second; }

Ranges in_both_cases(const Ranges& ranges) {
  Ranges both = ranges;
  for (const auto& [first, last] : ranges) {
    for (const char32_t a : {U'a', U'A'}) {
      const char32_t z = a + 25;
      if (first <= z && last >= a) both.emplace_back(std::max(first, a) ^ 0x20U, std::min(last, z) ^ 0x20U);
    }
  }
  return both;
}

/// What Python's `re` or JavaScript may take `\d`, `\w` or `\s` for, beside ASCII's. Any character may be of a word.
const Ranges& beyond_ascii(char letter) {
  static const Ranges words{{0x80, kLastCharacter}};
  static const Ranges spaces{{0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                             {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  if (letter != 'd') return letter == 'w' ? words : spaces;
  static const Ranges digits = [] {
    constexpr char32_t kEndOfScripts = 0x20000;
    Ranges all;
    for (char32_t code = 0x80; code < kEndOfScripts; ++code) {
      if (unicode::category(code) == "Nd") all.emplace_back(code, code);
    }
    return complement(complement(std::move(all)));
  }();
  return digits;
}

class TermParser {
 public:
  /// Only a regular expression has a `what`.
  explicit TermParser(std::string_view source, std::string_view what = "")
      : source_(source), rest_(source), what_(what) {
    check_size(std::ssize(source));
  }

  Language gbnf() && {
    for (skip_space(); !rest_.empty();) {
      if (!at_definition()) refuse_next();
      const int32_t rule = read_rule_name();
      if (!all_[rule].parts.empty()) refuse(fmt::format("a second rule \"{}\"", all_[rule].rule));
      take("::=");
      const int32_t body = read_choice(0);
      all_[rule].parts = {body};
    }
    for (const auto& [name, use] : rules_) {
      rest_ = use.place;
      if (all_[use.rule].parts.empty()) refuse(fmt::format("a rule that is missing: \"{}\" is not defined", name));
    }
    if (!rules_.contains("root")) fail(ErrorKind::invalid_argument, "the grammar has no rule \"root\"");
    return {std::move(all_), rules_["root"].rule};
  }

  Language regex(bool anywhere) && {
    anywhere_ = anywhere;
    any_case_ = take("(?i)");
    const int32_t anything = add({.kind = Term::repetition, .parts = {add_character(only('\n'), /*negated=*/true)}});
    std::vector<int32_t> choices;
    do {
      std::vector<int32_t> parts;
      if (!take("^") && !take("\\A") && anywhere) parts.push_back(anything);
      while (!at_end_of_sequence() && !take_last_anchor(/*consume=*/false)) parts.push_back(read_repetition(0));
      if (!take_last_anchor(/*consume=*/true) && anywhere) parts.push_back(anything);
      choices.push_back(join(Term::sequence, std::move(parts)));
    } while (take("|"));
    if (!rest_.empty()) refuse_next();
    const int32_t whole = join(Term::choice, std::move(choices));
    return {std::move(all_), whole};
  }

 private:
  struct FirstUse {
    int32_t rule = 0;
    std::string_view place;
  };

  [[nodiscard]] bool is_regex() const { return !what_.empty(); }

  [[noreturn]] void refuse(std::string_view problem) const {
    if (is_regex()) fail(ErrorKind::invalid_argument, "{} cannot be enforced: it has {}", what_, problem);
    const auto line = 1 + std::ranges::count(source_.substr(0, source_.size() - rest_.size()), '\n');
    fail(ErrorKind::invalid_argument, "in line {}, the grammar has {}", line, problem);
  }

  [[noreturn]] void refuse_next() const {
    size_t length = 0;
    unicode::next(rest_, length);
    refuse(fmt::format("an unexpected `{}`", rest_.substr(0, length)));
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  std::string_view take_run(std::string_view characters) {
    const std::string_view run = rest_.substr(0, rest_.find_first_not_of(characters));
    rest_.remove_prefix(run.size());
    return run;
  }

  void skip_space() {
    while (!is_regex() && (!take_run(" \t\r\n").empty() || rest_.starts_with('#'))) {
      if (rest_.starts_with('#')) rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    }
  }

  [[nodiscard]] bool at_definition() const {
    if (is_regex()) return false;
    const size_t end = std::min(rest_.find_first_not_of(kNameCharacters), rest_.size());
    const size_t next = std::min(rest_.find_first_not_of(" \t", end), rest_.size());
    return end > 0 && rest_.substr(next).starts_with("::=");
  }

  [[nodiscard]] bool at_end_of_sequence() const {
    return rest_.empty() || rest_[0] == '|' || rest_[0] == ')' || at_definition();
  }

  bool take_last_anchor(bool consume) {
    const std::string_view start = rest_;
    const bool found = (take("$") || take("\\z") || take("\\Z")) && at_end_of_sequence();
    if (!found || !consume) rest_ = start;
    return found;
  }

  int32_t add(Term term) {
    all_.push_back(std::move(term));
    return static_cast<int32_t>(all_.size() - 1);
  }

  int32_t join(Term::Kind kind, std::vector<int32_t> parts) {
    return parts.size() == 1 ? parts[0] : add({.kind = kind, .parts = std::move(parts)});
  }

  int32_t add_character(const Ranges& listed, bool negated = false) {
    Ranges ranges = complement(any_case_ ? in_both_cases(listed) : listed);
    if (!negated) ranges = complement(std::move(ranges));
    if (ranges.empty()) refuse("a class or an escape that stands for no character");
    const auto [known, is_new] = characters_.try_emplace(ranges);
    if (is_new) known->second = add({.kind = Term::character, .ranges = std::move(ranges)});
    return known->second;
  }

  int32_t read_choice(int depth) {
    check_depth(depth);
    std::vector<int32_t> choices;
    do {
      std::vector<int32_t> parts;
      for (skip_space(); !at_end_of_sequence();) parts.push_back(read_repetition(depth));
      choices.push_back(join(Term::sequence, std::move(parts)));
    } while (take("|"));
    return join(Term::choice, std::move(choices));
  }

  int32_t read_repetition(int depth) {
    int32_t item = read_item(depth);
    for (skip_space(); const std::optional<Term> counts = read_counts(); skip_space()) {
      check_depth(++depth);
      const int32_t part = std::exchange(item, add(*counts));
      all_[item].parts = {part};
      if (!is_regex()) continue;
      if (rest_.starts_with('+')) refuse("a possessive repetition");
      take("?");  // a lazy one matches the same texts
    }
    return item;
  }

  /// Nothing, and nothing is consumed, unless an operator of repetition comes next.
  std::optional<Term> read_counts() {
    if (take("*")) return {{.kind = Term::repetition}};
    if (take("+")) return {{.kind = Term::repetition, .least = 1}};
    if (take("?")) return {{.kind = Term::repetition, .most = 1}};
    const std::string_view start = rest_;
    if (!take("{")) return std::nullopt;
    const int32_t least = read_count();
    const int32_t most = take(",") ? read_count() : least;
    if (!take("}") || std::max(least, most) < 0) {
      rest_ = start;
      return std::nullopt;
    }
    if (most >= 0 && most < least) refuse(fmt::format("a repetition from {} down to {}", least, most));
    return {{.kind = Term::repetition, .least = std::max(least, 0), .most = most}};
  }

  int32_t read_count() {
    take_run(" ");
    const std::string_view digits = take_run("0123456789");
    take_run(" ");
    if (digits.size() > 9) refuse("a count of more than nine digits");
    int32_t count = -1;
    std::from_chars(digits.data(), digits.data() + digits.size(), count);
    return count;
  }

  int32_t read_item(int depth) {
    if (take("(")) return read_group(depth + 1);
    if (take("[")) return read_class();
    if (take(".")) return add_character(is_regex() ? only('\n') : Ranges(), /*negated=*/true);
    if (is_regex()) {
      if (take("^") || take("$")) refuse("an anchor in its middle");
      if (read_counts()) refuse("a repetition of nothing");
      return add_character(read_character());
    }
    if (kNameCharacters.find(rest_[0]) != std::string_view::npos) return read_rule_name();
    if (!take("\"")) refuse_next();
    std::vector<int32_t> parts;
    while (!take("\"")) parts.push_back(add_character(read_character()));
    return join(Term::sequence, std::move(parts));
  }

  int32_t read_rule_name() {
    const std::string_view place = rest_;
    const std::string_view name = take_run(kNameCharacters);
    skip_space();
    if (!rules_.contains(name)) rules_[name] = {add({.kind = Term::choice, .rule = std::string(name)}), place};
    return rules_[name].rule;
  }

  int32_t read_group(int depth) {
    if (is_regex() && take("?") && !take(":")) {
      if (take("=") || take("!") || take("<=") || take("<!")) refuse("a lookahead or lookbehind");
      const bool named = (take("<") || take("P<")) && !take_run(kNameCharacters).empty() && take(">");
      if (!named) refuse("a group with flags");
    }
    const int32_t inside = read_choice(depth);
    if (!take(")")) refuse("a parenthesis that is not closed");
    return inside;
  }

  int32_t read_class() {
    const bool negated = take("^");
    Ranges ranges;
    std::string escapes;
    for (bool bracket_is_text = is_regex() && !anywhere_; std::exchange(bracket_is_text, false) || !take("]");) {
      if (rest_.size() > 1 && rest_[0] == '\\' && kShorthands.find(rest_[1]) != std::string_view::npos) {
        if (escapes.find(static_cast<char>(rest_[1] ^ 0x20)) != std::string::npos) ranges = complement({});  // [\s\S]
        if (escapes.find(rest_[1]) != std::string::npos && take(rest_.substr(0, 2))) continue;
        escapes += rest_[1];
      }
      Ranges some = read_character(negated);
      if (is_single(some) && !rest_.starts_with("-]") && take("-")) {
        const Ranges last = read_character();
        if (!is_single(last) || last[0].first < some[0].first) refuse("a range whose ends are out of order");
        some[0].second = last[0].first;
      }
      ranges.insert(ranges.end(), some.begin(), some.end());
    }
    return add_character(ranges, negated);
  }

  /// One, or an escape such as `\d`. That has what it surely matches or, if it is to be `negated`, all that it may.
  Ranges read_character(bool negated = false) {
    const bool escaped = take("\\");
    if (rest_.empty()) refuse("a string, a class or an escape that is not finished");
    size_t length = 0;
    const char32_t code = unicode::next(rest_, length);
    rest_.remove_prefix(length);
    if (!escaped || code > 'z' || std::isalnum(static_cast<int>(code)) == 0) return only(code);
    const auto letter = static_cast<char>(code);
    if (letter == '0' && !rest_.empty() && rest_[0] >= '0' && rest_[0] <= '7') refuse("an octal escape; write \\xNN");
    if (const size_t at = std::string_view("nrtfv0").find(letter); at != std::string_view::npos) {
      return only(U"\n\r\t\f\v"[at]);
    }
    if (letter == 'u' && take("{")) return only(read_code(rest_.find('}'), "}"));
    if (letter == 'x' || letter == 'u' || letter == 'U')
      return only(read_code(letter == 'x' ? 2 : letter == 'u' ? 4 : 8));
    Ranges ranges;
    switch (std::tolower(letter)) {
      case 'd': ranges = {{'0', '9'}}; break;
      case 'w': ranges = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; break;
      case 's': ranges = {{'\t', '\r'}, {' ', ' '}}; break;
      default: refuse(fmt::format("the escape \\{}", letter));
    }
    if ((letter < 'a') != negated)
      std::ranges::copy(beyond_ascii(static_cast<char>(letter | 0x20)), std::back_inserter(ranges));
    return letter < 'a' ? complement(std::move(ranges)) : ranges;
  }

  char32_t read_code(size_t length, std::string_view close = "") {
    const std::string_view digits = rest_.substr(0, length);
    uint32_t code = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
    if (error != std::errc() || static_cast<size_t>(end - digits.data()) != length || code > kLastCharacter) {
      refuse("an escape that is not a character's code");
    }
    rest_.remove_prefix(length + close.size());
    return code;
  }

  std::string_view source_;
  std::string_view rest_;
  std::string_view what_;
  bool anywhere_ = false;  // as in a schema, whose expressions are JavaScript's, in which [^] is any character
  bool any_case_ = false;
  std::vector<Term> all_;
  std::map<Ranges, int32_t> characters_;
  std::map<std::string_view, FirstUse> rules_;
};

}  // namespace

Ranges complement(Ranges ranges) {
  ranges.emplace_back(0xD800, 0xDFFF);
  ranges.emplace_back(kLastCharacter + 1, kLastCharacter + 1);
  std::ranges::sort(ranges);
  Ranges others;
  char32_t next = 0;
  for (const auto& [first, last] : ranges) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  return others;
}

Language parse_gbnf(std::string_view source) { return TermParser(source).gbnf(); }

Language parse_regex(std::string_view source, std::string_view what, bool anywhere) {
  return TermParser(source, what).regex(anywhere);
}

}  // namespace bitmill::grammar
