// Patterns run on PCRE2, after the few places where its dialect differs are rewritten.
#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"
#include "text/unicode.h"

namespace bitmill::text {
namespace {

/// PCRE2 counts U+180E as a space, and marks and enclosed letters as no part of a word.
std::string class_members(char escape, bool in_class) {
  if (escape == 's' || escape == 'S') return R"(\t-\r\x20\x85\p{Z})";
  if (escape != 'w' && escape != 'W') return {};
  const std::string word = R"(\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}Ⓐ-ⓩ🄰-🅉🅐-🅩🅰-🆉)";
  return word + (in_class ? "" : "²³¹¼-¾");  // Oniguruma has another table for a bare \w
}

/// `x{1,3}+` repeats the repetition in Oniguruma, and is possessive in PCRE2.
bool repeats_a_count(std::string_view expression, size_t brace) {
  const size_t close = expression.find_first_not_of("0123456789,", brace + 1);
  const bool is_code_point = expression.substr(0, brace).ends_with("\\x");
  return close != std::string_view::npos && expression.substr(close, 2) == "}+" && !is_code_point;
}

std::string to_pcre2(std::string_view expression) {
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const char c = expression[i];
    if (c != '\\' || i + 1 == expression.size()) {
      if (in_class && (c == '[' || expression.substr(i, 2) == "&&")) {
        fail(ErrorKind::unsupported, "the tokenizer's pattern {} nests or intersects character classes", expression);
      }
      if (!in_class && c == '{' && repeats_a_count(expression, i)) {
        fail(ErrorKind::unsupported, "the tokenizer's pattern {} puts a + after a count", expression);
      }
      in_class = c == '[' || (in_class && c != ']');
      result += c;
      continue;
    }
    const char escape = expression[++i];
    const std::string members = class_members(escape, in_class);
    const bool negated = escape < 'a';
    if (escape == 'u') {
      result += fmt::format("\\x{{{}}}", expression.substr(i + 1, 4));
      i += 4;
    } else if (members.empty() || (in_class && negated)) {
      result += {c, escape};
    } else {
      result += in_class ? members : fmt::format("[{}{}]", negated ? "^" : "", members);
    }
  }
  return result;
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 160> buffer{};
  const int length = std::max(pcre2_get_error_message(error, buffer.data(), buffer.size()), 0);
  return {buffer.begin(), buffer.begin() + length};
}

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

struct MatchState {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{pcre2_match_data_create(1, nullptr),
                                                                           pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{pcre2_match_context_create(nullptr),
                                                                                    pcre2_match_context_free};
};

}  // namespace

Pattern::Pattern(std::string_view expression) {
  const std::string source = to_pcre2(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(units(source), source.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                    &error, &offset, nullptr);
  if (code == nullptr) {
    fail(ErrorKind::unsupported, "cannot use the tokenizer's pattern {}: {}", expression, message_of(error));
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where this fails, PCRE2 interprets
  code_.reset(code, pcre2_code_free);
}

Pattern Pattern::literal(std::string_view text) {
  std::string expression;
  for (size_t offset = 0; offset < text.size();) {
    expression += fmt::format("\\x{{{:x}}}", static_cast<uint32_t>(unicode::next(text, offset)));
  }
  return Pattern(expression);
}

std::optional<Pattern::Match> Pattern::find(std::string_view text, size_t offset) const {
  if (offset >= text.size()) return std::nullopt;
  thread_local const MatchState state;
  if (!state.data || !state.context) throw std::bad_alloc();
  // Real patterns back over a long run of one character a few times, so the limit on backtracking grows with the text.
  // It holds for each place where a match is tried.
  const auto limit = [](size_t value) { return static_cast<uint32_t>(std::min<size_t>(value, UINT32_MAX)); };
  pcre2_set_match_limit(state.context.get(), limit(100'000 + (32 * text.size())));
  pcre2_set_heap_limit(state.context.get(), limit(65'536 + text.size()));  // KiB
  const auto run = [&](uint32_t options) {
    return pcre2_match(code_.get(), units(text), text.size(), offset,
                       options | PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY_ATSTART, state.data.get(), state.context.get());
  };
  int status = run(0);
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(PCRE2_NO_JIT);  // the interpreter backtracks on the heap
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) fail(ErrorKind::unsupported, "the tokenizer's pattern fails on this text: {}", message_of(status));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(state.data.get());
  return Match{bounds[0], bounds[1]};
}

}  // namespace bitmill::text
