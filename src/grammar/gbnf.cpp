// GBNF has `.` and empty alternatives, which XGrammar lacks. XGrammar has macros and options of rules, whose cost has
// no bound, and which a user's text must therefore not spell.
#include "grammar/gbnf.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "grammar/rules.h"

namespace bitmill::grammar {
namespace {

bool is_name_character(char c) { return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '-' || c == '_'; }

/// Of the string or class that `text` starts with. XGrammar reports one that is not closed.
size_t enclosed_length(std::string_view text, char close) {
  size_t at = 1;
  while (at < text.size() && text[at] != close && text[at] != '\n') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

}  // namespace

std::string ebnf_of_gbnf(std::string_view source) {
  check_size(std::ssize(source));
  std::string result;
  UnrolledSize size;
  size_t empty_at = std::string::npos;  // where the alternative starts, while it has no element
  const auto end_alternative = [&] {
    if (empty_at != std::string::npos) result.insert(empty_at, "\"\"");
    empty_at = std::string::npos;
  };
  for (size_t length = 1; !source.empty(); source.remove_prefix(length), length = 1) {
    const char c = source[0];
    if (c == '#' || std::isspace(static_cast<uint8_t>(c)) != 0) {
      if (c == '#') length = std::min(source.find('\n'), source.size());
      if (c != '#') result += c;
      continue;
    }
    if (c == '|' || c == '(' || source.starts_with("::=")) {
      if (c == '|') end_alternative();
      if (c == '(') size.open_group();
      result += source.substr(0, length = c == ':' ? 3 : 1);
      empty_at = result.size();
      continue;
    }
    std::string element(1, c);
    if (is_name_character(c)) {
      length = static_cast<size_t>(std::ranges::find_if_not(source, is_name_character) - source.begin());
      const size_t next = std::min(source.find_first_not_of(" \t", length), source.size());
      if (source.substr(next).starts_with("::=")) end_alternative();
      element =
          std::string(c >= 'a' && c <= 'z' ? "" : "_").append(source.substr(0, length));  // macros are capitalized
      size.add(1);
    } else if (c == '"') {
      element = source.substr(0, length = enclosed_length(source, '"'));
      size.add(std::ssize(element));
    } else if (c == '[' || c == '.') {
      element = c == '.' ? " [^]" : std::string(" ").append(source.substr(0, length = enclosed_length(source, ']')));
      size.add(kClassSize);
    } else if (c == '{') {
      size.repeat(source);
      element = source.substr(0, length = std::min(source.find_first_not_of("0123456789, ", 1), source.size()));
    } else if (c == ')') {
      end_alternative();
      size.close_group();
    } else if (std::string_view("*+?}").find(c) == std::string_view::npos) {
      fail(ErrorKind::invalid_argument, "the grammar has an unexpected `{}` in line {}", c,
           1 + std::ranges::count(result, '\n'));
    }
    result += element;
    empty_at = std::string::npos;
  }
  end_alternative();
  return result += '\n';
}

}  // namespace bitmill::grammar
