#include "apps/history.h"

#include <fcntl.h>
#include <unistd.h>

#include <deque>
#include <filesystem>
#include <fstream>

#include "base/environment.h"

namespace bitmill::cli {
namespace {

constexpr size_t kLinesRecalled = 1000;

std::filesystem::path history_file() {
  if (std::string chosen = environment({"BITMILL_HISTORY"}); !chosen.empty()) return chosen;
  if (const std::string state = environment({"XDG_STATE_HOME"}); !state.empty()) return state + "/bitmill/history";
  const std::string home = environment({"HOME"});
  return home.empty() ? "" : home + "/.local/state/bitmill/history";
}

}  // namespace

std::vector<std::string> read_history() {
  std::deque<std::string> lines;
  std::ifstream file(history_file());
  for (std::string line; std::getline(file, line);) {
    lines.push_back(line);
    if (lines.size() > kLinesRecalled) lines.pop_front();
  }
  return {lines.begin(), lines.end()};
}

/// One write at the end, so that chats side by side lose none of each other's lines.
void add_to_history(const std::string& line) {
  const std::filesystem::path path = history_file();
  std::error_code ignored;
  create_directories(path.parent_path(), ignored);
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  [[maybe_unused]] const ssize_t written = write(file, (line + "\n").data(), line.size() + 1);
  close(file);
}

}  // namespace bitmill::cli
