// Every command, in the order of the help.
#include <vector>

#include "apps/command.h"

namespace bitmill::cli {

// Each is defined in commands/NAME.cpp.
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_embed();
std::unique_ptr<Command> make_inspect();
std::unique_ptr<Command> make_kernels();
std::unique_ptr<Command> make_logits();
std::unique_ptr<Command> make_perplexity();
std::unique_ptr<Command> make_run();
std::unique_ptr<Command> make_selftest();
std::unique_ptr<Command> make_template();
std::unique_ptr<Command> make_tokenize();

std::span<const CommandEntry> command_table() {
  static const std::vector<CommandEntry> table = {
      {"run", "Answer a prompt, or chat", make_run},
      {"embed", "Print a vector for each line of a text", make_embed},
      {"bench", "Measure prefill and decode speed", make_bench},
      {"perplexity", "Measure how well the model predicts a text", make_perplexity},
      {"logits", "Write the logits for a list of token ids", make_logits},
      {"inspect", "Show a checkpoint's formats and memory needs, or decode a tensor", make_inspect},
      {"tokenize", "Print the token ids of a text", make_tokenize},
      {"template", "Print the prompt that a chat request becomes", make_template},
      {"kernels", "Write the generated GPU kernels as text", make_kernels},
      {"selftest", "Run every op and format on a device against the reference", make_selftest},
  };
  return table;
}

}  // namespace bitmill::cli
