// libedit is opened at run time, through its readline interface, so that the program also starts without it.
#include "apps/terminal.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "apps/output.h"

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
    return {reinterpret_cast<decltype(Editor::read)>(dlsym(library, "readline")),
            reinterpret_cast<decltype(Editor::remember)>(dlsym(library, "add_history"))};
  }
  return {};
}

std::optional<std::string> read_plain_line(const char* prompt) {
  std::fputs(prompt, stderr);
  std::clearerr(stdin);
  std::string line;
  for (int c = std::getchar(); c != '\n'; c = std::getchar()) {
    if (c == EOF) return line.empty() ? std::nullopt : std::optional(line);
    line += static_cast<char>(c);
  }
  return line;
}

std::optional<std::string> read_edited_line(const Editor& editor, const char* prompt) {
  const std::unique_ptr<char, void (*)(void*)> line(editor.read(prompt), std::free);
  if (!line) return {};
  if (*line != '\0') editor.remember(line.get());
  return line.get();
}

}  // namespace

std::optional<std::string> read_line(const char* prompt) {
  static const Editor editor = open_editor();
  CtrlC::reset();
  const bool editing = editor.read != nullptr && editor.remember != nullptr;
  std::optional<std::string> line = editing ? read_edited_line(editor, prompt) : read_plain_line(prompt);
  if (!line || CtrlC::pressed()) std::fputc('\n', stderr);
  return CtrlC::pressed() ? "" : line;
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
