// Results go to standard output; notes and progress to standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace bitmill::cli {

/// Writes to standard output at once. A terminal gets control characters as escapes, since a model's vocabulary and
/// template may hold any; a pipe or a file gets the exact bytes. Both functions throw if it is closed or full.
void print(std::string_view text);
void flush_output();

/// Writes a line to standard error.
void note(std::string_view line);
/// The same for a part of a line, which a terminal shows faint.
void aside(std::string_view text);

/// Draws on standard error if that is a terminal, once the work has lasted long enough to notice, and erases itself.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ~ProgressBar() { clear(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  /// A `total` of 0 is unknown.
  void update(int64_t done, int64_t total, std::string_view detail = {});
  void clear();

 private:
  std::string label_;
  std::chrono::steady_clock::time_point next_draw_;
  bool drawn_ = false;
};

}  // namespace bitmill::cli
