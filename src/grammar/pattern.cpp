// XGrammar settles a token in advance only if it ends in the rule where it began, and else tries it at every step. So a
// pattern is one rule, with its repetitions written out and its closing quote. Only a repeated class is quick at any
// count, if it is spelled as a negated one that excludes the byte after it.
#include "grammar/pattern.h"

#include <algorithm>

#include "base/error.h"
#include "grammar/schema.h"
#include "grammar/term.h"

namespace bitmill::grammar {
namespace {

std::string spelled(const Ranges& ranges, fmt::format_string<uint32_t> escape) {
  std::string text;
  for (const auto& [first, last] : ranges) {
    text.append(fmt::format(escape, uint32_t{first})).append("-").append(fmt::format(escape, uint32_t{last}));
  }
  return text;
}

int64_t class_size(const Ranges& ranges) {
  int64_t count = 0;
  for (const auto& [first, last] : ranges) count += last - first + 1;
  constexpr int64_t kHexDigitsAndSigns = 25;
  return count > 0x80 ? kAnyCharacterSize : count > kHexDigitsAndSigns ? kLetterSize : std::min<int64_t>(count, 5);
}

class PatternWriter {
 public:
  explicit PatternWriter(const StringPattern& pattern)
      : pattern_(pattern),
        language_(parse_regex(pattern.regex, fmt::format("the schema's `{}`", pattern.keyword), /*anywhere=*/true)) {}

  std::optional<std::string> write(Rules& rules, std::string_view close) const {
    const Term& whole = at(language_.whole);
    const bool one_class = whole.kind == Term::repetition && at(whole.parts[0]).kind == Term::character;
    const bool has_length = pattern_.least > 0 || pattern_.most >= 0;
    if (one_class && (has_length || whole.most >= 0 || whole.least > 1)) {
      const int64_t least = std::max<int64_t>(pattern_.least, whole.least);
      const int64_t most = std::min<uint64_t>(pattern_.most, int64_t{whole.most});
      if (most >= 0 && least > most) return std::nullopt;
      const std::string others = spelled(complement(plain(at(whole.parts[0]), close[0])), "\\U{:08x}");
      return rules.add(fmt::format(R"([^{}\ud800-\udfff]{} {})", others, counts(least, most), literal(close)),
                       kAnyCharacterSize);
    }
    if (has_length) refuse_keyword(pattern_.least > 0 ? "minLength" : "maxLength", "it stands beside `pattern`");
    const int64_t unrolled = size(whole, 0);
    std::string regex = text(whole);
    for (const char byte : close) regex += fmt::format("\\x{:02x}", byte);
    const std::string body = fmt::format("Regex({}, flags=\"u\")", literal(regex));
    return rules.add(body, unrolled - std::ssize(body));
  }

 private:
  [[nodiscard]] const Term& at(int32_t index) const { return language_.terms[index]; }

  [[nodiscard]] Ranges plain(const Term& one, char32_t also_without = '"') const {
    Ranges others = complement(one.ranges);
    others.insert(others.end(), {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {also_without, also_without}});
    Ranges ranges = complement(std::move(others));
    if (ranges.empty()) refuse_keyword(pattern_.keyword, "it has a character that the string cannot hold as it is");
    return ranges;
  }

  [[nodiscard]] int64_t size(const Term& term, int depth) const {
    check_depth(depth / 3);  // a group may be a repetition of a choice of sequences
    int64_t total = term.kind == Term::character ? class_size(plain(term)) : 1;
    for (const int32_t part : term.parts) check_size(total += size(at(part), depth + 1));
    const int64_t count = std::max({term.least, term.most, 1});
    total *= count > kUnrolledRepeats ? 2 * count : count;
    if (count > 1 && has_loop(at(term.parts[0]))) total *= std::min(count, kMostCopiesAtOnce);
    check_size(total);
    return total;
  }

  [[nodiscard]] bool has_loop(const Term& term) const {
    const auto loops = [&](int32_t part) { return has_loop(at(part)); };
    return (term.kind == Term::repetition && term.most < 0) || std::ranges::any_of(term.parts, loops);
  }

  [[nodiscard]] std::string text(const Term& term) const {
    if (term.kind == Term::character) return "[" + spelled(plain(term), "\\u{{{:x}}}") + "]";
    if (term.kind == Term::repetition) return repeat(text(at(term.parts[0])), term.least, term.most);
    std::string group = "(";
    for (const int32_t& part : term.parts) {
      group.append(term.kind == Term::choice && &part != term.parts.data() ? "|" : "").append(text(at(part)));
    }
    check_size(std::ssize(group) / kBytesPerSize);
    return group += ')';
  }

  /// In runs that are short enough for XGrammar to write out.
  static std::string repeat(const std::string& part, int64_t least, int64_t most) {
    constexpr int64_t kRun = kUnrolledRepeats;
    std::string text = "(";
    size_t groups = 1;
    for (; std::max(least, most) > kRun; least = std::max<int64_t>(least - kRun, 0), most -= most < 0 ? 0 : kRun) {
      if (least < kRun) text += fmt::format("({}{{{},{}}}|", part, least, kRun - 1);
      groups += least < kRun ? 1 : 0;
      text += fmt::format("{}{{{}}}", part, kRun);
      check_size(std::ssize(text) / kBytesPerSize);
      check_depth(static_cast<int64_t>(groups));
    }
    return text + part + counts(least, most) + std::string(groups, ')');
  }

  static constexpr int64_t kBytesPerSize = 32;
  static constexpr int64_t kMostCopiesAtOnce = 32;  // of a loop, in any of which one token may end

  StringPattern pattern_;
  Language language_;
};

}  // namespace

std::optional<std::string> pattern_expression(Rules& rules, const StringPattern& pattern, std::string_view close) {
  return PatternWriter(pattern).write(rules, close);
}

}  // namespace bitmill::grammar
