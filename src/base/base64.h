// Base64 with the standard alphabet (RFC 4648).
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace bitmill {

std::string encode_base64(std::span<const std::byte> bytes);
/// Nothing if the text is not base64. Padding is optional, and white space is skipped.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace bitmill
