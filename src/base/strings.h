// Small helpers for strings. Case and padding are ASCII.
#pragma once

#include <string>
#include <string_view>

namespace bitmill {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

inline std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline std::string_view trimmed(std::string_view text, std::string_view padding = " \t\r\n") {
  const size_t first = text.find_first_not_of(padding);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(padding) + 1 - first);
}

}  // namespace bitmill
