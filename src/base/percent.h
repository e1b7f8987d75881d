// The escapes of a URL.
#pragma once

#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

namespace bitmill {

/// A `%` that starts no escape stays.
inline std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped =
        text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    i += escaped ? 2 : 0;
  }
  return decoded;
}

}  // namespace bitmill
