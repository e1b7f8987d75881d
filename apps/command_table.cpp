// Every command, in the order of the help.
#include <vector>

#include "apps/command.h"

namespace bitmill::cli {

// Each is defined in commands/NAME.cpp.

std::span<const CommandEntry> command_table() {
  static const std::vector<CommandEntry> table = {};
  return table;
}

}  // namespace bitmill::cli
