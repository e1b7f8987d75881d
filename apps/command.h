// A command of the program. Each has one file in commands/ and one row in command_table.cpp.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "apps/options.h"

namespace bitmill::cli {

class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Options& options) = 0;
  /// Fails by throwing: a UsageError exits with 2, anything else with 1.
  virtual void run() = 0;
};

struct Example {
  const char* purpose;
  const char* arguments;  // what follows "bitmill NAME"
};

struct CommandEntry {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*make)();
  std::vector<Example> examples;  // end the command's help
};

std::span<const CommandEntry> command_table();

/// The chosen command with its options set, or null if the help or the version was asked for and has been printed.
std::unique_ptr<Command> parse_command_line(int argc, const char* const* argv);

}  // namespace bitmill::cli
