// All control of whitespace happens here.
#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/limits.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kNotFound = std::string_view::npos;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }

/// Every line ends in LF, but the last ends in nothing.
std::string with_plain_newlines(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() && {
    while (offset_ < source_.size()) {
      size_t tag = source_.find('{', offset_);
      while (tag != kNotFound && at(tag + 1) != '{' && at(tag + 1) != '%' && at(tag + 1) != '#') {
        tag = source_.find('{', tag + 1);
      }
      read_text(std::min(tag, source_.size()));
      if (tag != kNotFound) read_tag();
    }
    push(Kind::end, "the end of the template");
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] char at(size_t offset) const { return offset < source_.size() ? source_[offset] : '\0'; }
  [[nodiscard]] bool sees(std::string_view text) const { return source_.substr(offset_).starts_with(text); }
  [[nodiscard]] size_t after_spaces(size_t offset) const { return unicode::skip(source_, offset, is_space); }
  [[nodiscard]] size_t after_sign(size_t offset) const {
    return at(offset) == '-' || at(offset) == '+' ? offset + 1 : offset;
  }

  std::string_view advance_to(size_t offset) {
    const std::string_view passed = source_.substr(offset_, offset - offset_);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    offset_ += passed.size();
    return passed;
  }

  void push(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  /// The text up to a tag, less the spaces that the tag takes.
  void read_text(size_t tag) {
    const bool starts_line = offset_ == 0 || at(offset_ - 1) == '\n';
    std::string_view text = advance_to(tag);
    const size_t spaces = unicode::skip_back(text, text.size(), is_space);
    const size_t last_line = text.rfind('\n') + 1;
    const bool is_block = at(tag + 1) == '%' || at(tag + 1) == '#';
    if (at(tag + 2) == '-') {
      text = text.substr(0, spaces);
    } else if (is_block && at(tag + 2) != '+' && spaces <= last_line && (last_line > 0 || starts_line)) {
      text = text.substr(0, last_line);
    }
    if (!text.empty()) push(Kind::text, text);
  }

  /// Steps over a tag's closing delimiter, which starts here with or without a sign, and the spaces that it takes.
  void close_tag(bool is_block) {
    const char sign = at(offset_);
    advance_to(after_sign(offset_) + 2);
    if (sign == '-') {
      advance_to(after_spaces(offset_));
    } else if (sign != '+' && is_block && sees("\n")) {
      advance_to(offset_ + 1);
    }
  }

  /// If the tag at `tag` is `{% word %}`, where its closing delimiter starts.
  [[nodiscard]] size_t lone_word(size_t tag, std::string_view word) const {
    const size_t begin = after_spaces(after_sign(tag + 2));
    if (!source_.substr(begin).starts_with(word)) return kNotFound;
    const size_t close = after_spaces(begin + word.size());
    return source_.substr(after_sign(close)).starts_with("%}") ? close : kNotFound;
  }

  void read_raw() {
    size_t tag = source_.find("{%", offset_);
    while (tag != kNotFound && lone_word(tag, "endraw") == kNotFound) tag = source_.find("{%", tag + 2);
    if (tag == kNotFound) fail_at(line_, "a raw block is not closed");
    read_text(tag);
    advance_to(lone_word(tag, "endraw"));
    close_tag(/*is_block=*/true);
  }

  void read_tag() {
    const char kind = at(offset_ + 1);
    if (const size_t close = kind == '%' ? lone_word(offset_, "raw") : kNotFound; close != kNotFound) {
      advance_to(close);
      close_tag(/*is_block=*/false);
      return read_raw();
    }
    advance_to(after_sign(offset_ + 2));
    if (kind == '#') {
      const size_t close = source_.find("#}", offset_);
      if (close == kNotFound) fail_at(line_, "a comment is not closed");
      advance_to(close > offset_ && after_sign(close - 1) == close ? close - 1 : close);
      return close_tag(/*is_block=*/true);
    }
    const std::string_view closer = kind == '%' ? "%}" : "}}";
    push(Kind::symbol, kind == '%' ? "{%" : "{{");
    for (int open_braces = 0;;) {
      advance_to(after_spaces(offset_));
      if (offset_ == source_.size()) fail_at(line_, "a tag is not closed");
      if (open_braces == 0 && source_.substr(after_sign(offset_)).starts_with(closer)) break;
      open_braces += static_cast<int>(sees("{")) - static_cast<int>(sees("}"));
      read_token();
    }
    push(Kind::symbol, closer);
    close_tag(kind == '%');
  }

  void read_token() {
    const char c = at(offset_);
    if (c == '"' || c == '\'') return read_string(c);
    if (is_digit(c)) return read_number();
    if (const size_t end = unicode::skip(source_, offset_, unicode::is_word); end > offset_) {
      return push(Kind::name, advance_to(end));
    }
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (sees(symbol)) return push(Kind::symbol, advance_to(offset_ + 2));
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(c) == kNotFound) {
      size_t end = offset_;
      unicode::next(source_, end);
      fail_at(line_, fmt::format("unexpected '{}'", advance_to(end)));
    }
    push(Kind::symbol, advance_to(offset_ + 1));
  }

  void read_number() {
    const auto digits = [&](size_t from) {
      return unicode::skip(source_, from, [](char32_t c) { return is_digit(c) || c == '_'; });
    };
    const size_t whole = digits(offset_);
    size_t end = whole;
    if (at(offset_ - 1) != '.') {  // in `a.0.1`, both are indices
      if (at(end) == '.' && is_digit(at(end + 1))) end = digits(end + 1);
      if ((at(end) == 'e' || at(end) == 'E') && is_digit(at(after_sign(end + 1)))) end = digits(after_sign(end + 1));
    }
    std::string text(advance_to(end));
    std::erase(text, '_');
    push(end == whole ? Kind::integer : Kind::real, text);
  }

  void read_string(char quote) {
    std::string text;
    size_t end = offset_ + 1;
    while (at(end) != quote) {
      if (end >= source_.size()) fail_at(line_, "a string is not closed");
      const char c = at(end++);
      if (c == '\\') {
        end = read_escape(end, text);
      } else {
        text += c;
      }
    }
    push(Kind::string, text);
    advance_to(end + 1);
  }

  /// Python's escapes, from after the backslash. Returns where the escape ends.
  size_t read_escape(size_t offset, std::string& text) const {
    const char c = at(offset);
    if (c == '\n') return offset + 1;
    if (const size_t simple = std::string_view("\\'\"abfnrtv").find(c); simple != kNotFound) {
      text += "\\'\"\a\b\f\n\r\t\v"[simple];
      return offset + 1;
    }
    const size_t hex_digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    const std::string_view digits = hex_digits > 0 ? source_.substr(offset + 1, hex_digits) : source_.substr(offset, 3);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits > 0 ? 16 : 8).ptr;
    if (end < digits.data() + hex_digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail_at(line_, "a string has an invalid escape");
    }
    unicode::append(text, end == digits.data() ? U'\\' : code);  // an unknown escape keeps its backslash
    return end - source_.data();
  }

  std::string_view source_;
  size_t offset_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail(ErrorKind::bad_file, "the chat template is over the limit of {} MiB", kMaxSourceBytes >> 20);
  }
  if (!unicode::is_valid(source)) fail(ErrorKind::bad_file, "the chat template is not valid UTF-8");
  return Lexer(with_plain_newlines(source)).run();
}

void fail_at(int line, std::string_view message, ErrorKind kind) {
  fail(kind, "chat template, line {}: {}", line, message);
}

}  // namespace bitmill::jinja
