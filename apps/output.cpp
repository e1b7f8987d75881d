// Standard output with its errors checked, and the progress bar.
#include "apps/output.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/printable.h"

namespace bitmill::cli {
namespace {

constexpr auto kRedraw = std::chrono::milliseconds(150);
constexpr int64_t kBarWidth = 24;

/// Not through stdio, which gives up when Ctrl-C interrupts a wait for a slow reader.
bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), std::min(text.size(), size_t{1} << 30));
    if (written < 0 && errno == EAGAIN) {  // another program that shares the pipe has made it non-blocking
      pollfd room{descriptor, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (written < 0 && errno != EINTR) {
      return false;
    }
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

void write_to_stderr(std::string_view text) { write_all(STDERR_FILENO, text); }

[[noreturn]] void fail_to_print() {
  fail(ErrorKind::bad_file, "cannot write to standard output: {}", std::generic_category().message(errno));
}

}  // namespace

void print(std::string_view text) {
  static const bool is_terminal = isatty(STDOUT_FILENO) != 0;
  std::string escaped;
  if (is_terminal) text = escaped = printable_lines(text);
  flush_output();
  if (!write_all(STDOUT_FILENO, text)) fail_to_print();
}

void flush_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail_to_print();
}

void note(std::string_view line) { write_to_stderr(printable_lines(line) + "\n"); }

void aside(std::string_view text) {
  static const bool is_terminal = isatty(STDERR_FILENO) != 0;
  write_to_stderr(is_terminal ? "\033[2m" + printable_lines(text) + "\033[0m" : printable_lines(text));
}

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), next_draw_(std::chrono::steady_clock::now() + kRedraw) {}

void ProgressBar::update(int64_t done, int64_t total, std::string_view detail) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_ || isatty(STDERR_FILENO) == 0) return;
  next_draw_ = now + kRedraw;
  std::string bar;
  if (total > 0) {
    const int64_t percent = std::clamp<int64_t>(done, 0, total) * 100 / total;
    bar = fmt::format("[{:<{}}] {:3}% ", std::string(percent * kBarWidth / 100, '#'), kBarWidth, percent);
  }
  write_to_stderr(fmt::format("\r{} {}{}\033[K", printable(label_), bar, printable(detail)));
  drawn_ = true;
}

void ProgressBar::clear() {
  if (std::exchange(drawn_, false)) std::fputs("\r\033[K", stderr);
}

}  // namespace bitmill::cli
