#include "base/printable.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace bitmill {
namespace {

/// The length of the printable character at the start of `text`, or 0.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t point = lead & 0x7FU >> length;
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<uint8_t>(text[i]);
    if (next >> 6 != 2) return 0;
    point = point << 6 | (next & 0x3FU);
  }
  const uint32_t least = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;  // U+0080 to U+009F are controls
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  const bool reorders_text = (point >= 0x2028 && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
  return point < least || point > 0x10FFFF || surrogate || reorders_text ? 0 : length;
}

}  // namespace

std::string printable(std::string_view text, size_t limit) {
  std::string out;
  while (!text.empty()) {
    if (out.size() >= limit) return out + "...";
    const size_t length = printable_length(text);
    if (length > 0) {
      out += text.substr(0, length);
    } else {
      out += text[0] == '\n' ? "\\n" : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(length > 0 ? length : 1);
  }
  return out;
}

std::string printable_lines(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t"), text.size());
    std::string_view part = text.substr(0, end);
    if (part.ends_with('\r')) part.remove_suffix(1);  // its line feed may come with the next token
    out.append(printable(part, SIZE_MAX)).append(text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return out;
}

}  // namespace bitmill
