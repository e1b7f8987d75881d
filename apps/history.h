// The lines typed in earlier chats, in a file that only their owner can read. A chat goes on if it cannot be used.
#pragma once

#include <string>
#include <vector>

namespace bitmill::cli {

/// The newest, oldest first.
std::vector<std::string> read_history();
void add_to_history(const std::string& line);

}  // namespace bitmill::cli
