// Changed bytes rarely get past a parser. Most changes here keep a file's syntax, and so reach what lies behind it.
#pragma once

#include <string>
#include <string_view>

namespace bitmill::fuzz {

/// Reads a libFuzzer dictionary in which every byte is a `\xHH` escape.
void load_words(const char* path);

std::string mutate(std::string_view input, unsigned seed);

}  // namespace bitmill::fuzz
