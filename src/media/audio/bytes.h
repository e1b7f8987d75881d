// Reading a file's headers without passing its end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace bitmill::container {

inline std::string_view from(std::string_view bytes, size_t at) { return bytes.substr(std::min(at, bytes.size())); }

/// Of those bytes that there are. An ID3 tag uses seven bits of each.
inline uint64_t number_at(std::string_view bytes, size_t at, size_t count, bool big_endian = true, int bits = 8) {
  const std::string_view digits = from(bytes, at).substr(0, count);
  uint64_t value = 0;
  for (size_t i = 0; i < digits.size(); ++i) {
    value = value << bits | (static_cast<uint8_t>(digits[big_endian ? i : digits.size() - 1 - i]) & ((1U << bits) - 1));
  }
  return value;
}

inline bool starts_with_tag(std::string_view bytes) {
  return bytes.starts_with("ID3") || bytes.starts_with("TAG") || bytes.starts_with("APETAGEX");
}

}  // namespace bitmill::container
