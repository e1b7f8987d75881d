// Text from a file or a server, made safe for a terminal.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace bitmill {

/// One line of valid UTF-8: control characters and invalid bytes become escapes such as `\x1b`, and text beyond
/// `limit` bytes becomes "...". The message of every `fail` goes through it.
std::string printable(std::string_view text, size_t limit = 200);

/// The same for text of any length, which keeps its line feeds and tabs. A carriage return that ends a line is dropped.
std::string printable_lines(std::string_view text);

}  // namespace bitmill
