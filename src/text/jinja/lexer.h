// Jinja source to tokens, with `trim_blocks` and `lstrip_blocks` on, as `transformers` has them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace bitmill::jinja {

struct Token {
  enum class Kind : uint8_t { text, name, string, integer, real, symbol, end };
  Kind kind;
  std::string text;  // the delimiters of tags are symbols: "{{", "}}", "{%", "%}"
  int line;
};

/// The last token is `end`.
std::vector<Token> lex(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message, ErrorKind kind = ErrorKind::bad_file);

}  // namespace bitmill::jinja
