#include "text/jinja/deadline.h"

#include <utility>

#include "text/jinja/value.h"

namespace bitmill::jinja {
namespace {

thread_local Deadline* current = nullptr;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

}  // namespace

Deadline::Deadline(double seconds)
    : seconds_(seconds),
      start_(thread_seconds()),
      last_look_(std::time(nullptr)),
      outer_(std::exchange(current, this)) {}

Deadline::~Deadline() { current = outer_; }

void Deadline::check() {
  if (current == nullptr) return;
  // The calendar takes nanoseconds to read, and the thread's clock a system call.
  const std::time_t now = std::time(nullptr);
  if (std::exchange(current->last_look_, now) != now && thread_seconds() - current->start_ > current->seconds_) {
    reject("the template's steps are over their limit of {:.0f} s", current->seconds_);
  }
}

}  // namespace bitmill::jinja
