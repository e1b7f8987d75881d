// Sizes as people type them.
#pragma once

#include <cstdint>
#include <string_view>

namespace bitmill {

/// "10G", "1.5 GiB", "512m" or "4096". K, M, G and T are powers of 1,024, with or without "B" or "iB", as in
/// nvidia-smi. Throws `invalid_argument` unless it is at least one byte.
int64_t parse_byte_size(std::string_view text);

}  // namespace bitmill
