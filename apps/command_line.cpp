// Hands the commands' options to CLI11.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "apps/command.h"
#include "apps/output.h"

namespace bitmill::cli {
namespace {

void add_option(CLI::App& app, const Option& option) {
  const auto set = [option](const CLI::results_t& texts) {
    try {
      for (const std::string& text : texts) option.set(text);
    } catch (const UsageError& error) {
      throw UsageError(option.names + ": " + error.what());
    }
    return true;
  };
  CLI::Option* added = app.add_option(option.names, set, option.help);
  added->required(option.required);
  added->multi_option_policy(option.repeats ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::TakeLast);
  if (option.repeats && added->get_positional()) added->expected(1, -1)->allow_extra_args();
  if (option.type.empty()) {
    added->expected(0)->disable_flag_override();
  } else {
    added->type_name(option.type)->default_str(option.fallback);
  }
}

std::string examples_of(const CommandEntry& entry) {
  std::string text = "Examples:";
  for (const Example& example : entry.examples) {
    text += std::string("\n  # ") + example.purpose + "\n  bitmill " + entry.name + " " + example.arguments;
  }
  return text;
}

}  // namespace

std::unique_ptr<Command> parse_command_line(int argc, const char* const* argv) {
  CLI::App app("Runs quantized language models at the speed of memory.", "bitmill");
  app.set_version_flag("--version", std::string("bitmill " BITMILL_VERSION));
  app.require_subcommand(0, 1);
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  for (const CommandEntry& entry : command_table()) {
    auto& [parser, command] = commands.emplace_back(app.add_subcommand(entry.name, entry.summary), entry.make());
    parser->footer(examples_of(entry));
    Options options;
    command->declare(options);
    for (const Option& option : options.all()) add_option(*parser, option);
  }
  app.footer(examples_of(command_table().front()) +
             "\n\n`bitmill COMMAND --help` gives each command's options and examples.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    print(std::string(version.what()) + "\n");
    return nullptr;
  } catch (const CLI::CallForHelp&) {
    print(app.help());
    return nullptr;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  for (auto& [parser, command] : commands) {
    if (parser->parsed()) return std::move(command);
  }
  throw UsageError("a command is needed");
}

}  // namespace bitmill::cli
