// Text from a file or a pipe. It must be UTF-8, and a byte order mark is dropped.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill::cli {

std::string read_text(const std::string& path);
/// Without their ends. An empty line counts, so that input and output stay aligned.
std::vector<std::string> read_lines(const std::string& path);
/// A template, a schema or a grammar, which must not be empty; nothing if none was named.
std::string read_source(const std::optional<std::string>& path);
/// The bytes of the file, whose header is checked.
std::string read_image(const std::string& path);
/// A path as it is typed at a prompt, or as a terminal spells a file that is dropped on it: perhaps with `~/`, quotes
/// or backslashes. Nothing else of a shell's is expanded, and a file of just that name wins.
std::string typed_path(std::string_view typed);
/// The items of a JSON list of tools.
std::vector<std::string> read_tool_list(const std::string& path);
/// All of standard input, with `unix_lines`; nothing if it is a terminal, or not open for reading, as
/// `nohup` leaves it.
std::optional<std::string> read_piped_input();
/// CRLF and CR become LF, so that a text is the same whichever system saved it.
std::string unix_lines(std::string_view text);

}  // namespace bitmill::cli
