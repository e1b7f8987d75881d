// libedit is opened at run time, through its readline interface, so that the program also starts without it.
#include "apps/terminal.h"

#include <dlfcn.h>
#include <poll.h>
#include <termios.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "apps/history.h"
#include "apps/output.h"
#include "base/strings.h"

namespace bitmill::cli {
namespace {

std::atomic<bool> interrupted{false};

void on_interrupt(int /*signal*/) {
  if (!interrupted.exchange(true)) return;
  constexpr std::string_view kMessage = "\nerror: interrupted\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

struct Editor {
  char* (*read)(const char*) = nullptr;
  int (*remember)(const char*) = nullptr;
};

Editor open_editor() {
  if (isatty(STDOUT_FILENO) == 0) return {};  // libedit would write its prompts among the answers
  for (const char* name : {"libedit.so.2", "libedit.so.0", "libedit.3.dylib"}) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    // In the plain C locale libedit drops every character beyond ASCII.
    if (std::setlocale(LC_CTYPE, "") == nullptr || MB_CUR_MAX == 1) std::setlocale(LC_CTYPE, "C.UTF-8");
    // Or a pasted tab would complete a file's name.
    if (auto* no_completion = static_cast<int*>(dlsym(library, "rl_inhibit_completion"))) *no_completion = 1;
    const Editor editor{reinterpret_cast<decltype(Editor::read)>(dlsym(library, "readline")),
                        reinterpret_cast<decltype(Editor::remember)>(dlsym(library, "add_history"))};
    if (editor.read == nullptr || editor.remember == nullptr) continue;
    for (const std::string& line : read_history()) editor.remember(line.c_str());
    return editor;
  }
  return {};
}

/// Not through stdio, whose buffer would hide the rest of a paste from `more_is_waiting`.
std::optional<std::string> read_plain_line(const char* prompt) {
  std::fputs(prompt, stderr);
  std::string line;
  for (char c = 0; read(STDIN_FILENO, &c, 1) == 1; line += c) {
    if (c == '\n') return line;
  }
  return line.empty() ? std::nullopt : std::optional(line);
}

std::optional<std::string> read_edited_line(const Editor& editor, const char* prompt) {
  const std::unique_ptr<char, void (*)(void*)> line(editor.read(prompt), std::free);
  if (!line) return {};
  return line.get();
}

/// Nobody types this fast, so it is the rest of a paste. A line that is not finished shows only outside line mode.
bool more_is_waiting() {
  constexpr int kPasteGapMs = 20;
  termios before{};
  if (tcgetattr(STDIN_FILENO, &before) != 0) return false;
  termios by_bytes = before;
  by_bytes.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
  by_bytes.c_cc[VMIN] = 1;
  tcsetattr(STDIN_FILENO, TCSANOW, &by_bytes);
  pollfd input{STDIN_FILENO, POLLIN, 0};
  const bool waiting = poll(&input, 1, kPasteGapMs) > 0;
  tcsetattr(STDIN_FILENO, TCSANOW, &before);
  return waiting;
}

}  // namespace

std::optional<std::string> read_turn() {
  constexpr std::string_view kQuotes = R"(""")";
  constexpr size_t kLineModeBytes = 4095;  // all that Linux keeps of a line, if no editor reads it as it comes
  static const Editor editor = open_editor();
  CtrlC::reset();
  std::optional<std::string> turn;
  for (bool more = true; more;) {
    const char* prompt = turn ? ". " : "> ";
    const std::optional<std::string> line =
        editor.read != nullptr ? read_edited_line(editor, prompt) : read_plain_line(prompt);
    if (!line || CtrlC::pressed()) std::fputc('\n', stderr);
    if (CtrlC::pressed()) return "";
    if (!line) break;
    if (editor.read == nullptr && line->size() >= kLineModeBytes) {
      tcflush(STDIN_FILENO, TCIFLUSH);
      note("error: the terminal has cut this line short; give a text of this length on standard input");
      return "";
    }
    if (editor.remember != nullptr && !line->empty() && !line->starts_with(' ')) {
      editor.remember(line->c_str());
      add_to_history(*line);
    }
    turn = turn ? *turn + "\n" + *line : *line;
    if (more_is_waiting()) continue;
    if (turn->starts_with(kQuotes)) {
      more = turn->find(kQuotes, kQuotes.size()) == std::string::npos;
    } else if (more = turn->ends_with('\\'); more) {
      turn->pop_back();
    }
  }
  if (turn && turn->size() >= 2 * kQuotes.size() && turn->starts_with(kQuotes) && turn->ends_with(kQuotes)) {
    return std::string(
        trimmed(std::string_view(*turn).substr(kQuotes.size(), turn->size() - 2 * kQuotes.size()), "\n"));
  }
  return turn;
}

void end_answer_line() { isatty(STDOUT_FILENO) != 0 ? print("\n") : note(""); }

CtrlC::CtrlC() {
  reset();
  struct sigaction action{};
  action.sa_handler = on_interrupt;  // without SA_RESTART, so that it also ends a wait for input
  sigaction(SIGINT, &action, &previous_);
}

CtrlC::~CtrlC() { sigaction(SIGINT, &previous_, nullptr); }

bool CtrlC::pressed() { return interrupted; }

void CtrlC::reset() { interrupted = false; }

}  // namespace bitmill::cli
