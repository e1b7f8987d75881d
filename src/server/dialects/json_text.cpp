#include "server/dialects/json_text.h"

#include <fmt/core.h>

#include "text/unicode.h"

namespace bitmill::server {

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char c : unicode::repaired(text)) {
    if (c == '"' || c == '\\' || c == '\n') {
      json += {'\\', c == '\n' ? 'n' : c};
    } else if (static_cast<unsigned char>(c) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  return json += '"';
}

std::string floats_json(std::span<const float> values) {
  std::string items;
  for (const float value : values) append_item(items, fmt::format("{:.9g}", value));
  return "[" + items + "]";
}

}  // namespace bitmill::server
