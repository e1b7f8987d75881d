// Every command, in the order of the help.
#include <vector>

#include "apps/command.h"

namespace bitmill::cli {

// Each is defined in commands/NAME.cpp.
std::unique_ptr<Command> make_selftest();

std::span<const CommandEntry> command_table() {
  static const std::vector<CommandEntry> table = {
      {"selftest", "Run every op and format on a device against the reference", make_selftest},
  };
  return table;
}

}  // namespace bitmill::cli
