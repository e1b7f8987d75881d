// What a chat needs from the terminal: edited lines and Ctrl-C.
#pragma once

#include <csignal>
#include <optional>
#include <string>

namespace bitmill::cli {

/// The user's next text, or nothing at the end of input. It goes on over several lines if they are pasted, end in a
/// backslash, or stand between `"""`. Editing and history come from libedit, if this machine has it. Ctrl-C gives an
/// empty text while a `CtrlC` lives.
std::optional<std::string> read_turn();

/// Moves a terminal to a new line after an answer, without adding to an answer that goes to a pipe or a file.
void end_answer_line();

/// While one lives, Ctrl-C sets a flag instead of ending the program. A second one before `reset` exits with 1.
class CtrlC {
 public:
  CtrlC();
  ~CtrlC();
  CtrlC(const CtrlC&) = delete;
  CtrlC& operator=(const CtrlC&) = delete;

  static bool pressed();
  static void reset();

 private:
  struct sigaction previous_{};
};

}  // namespace bitmill::cli
