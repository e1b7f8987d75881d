// Steps only estimate a template's work, and some operations cost far more than they are charged. This is the backstop.
#pragma once

#include <ctime>

namespace bitmill::jinja {

/// While it lives, bounds the processor time of its thread, so a busy machine does not set it off.
class Deadline {
 public:
  explicit Deadline(double seconds);
  ~Deadline();
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;

  /// Throws within a second after this thread's deadline, if it has one. Cheap enough for an inner loop.
  static void check();

 private:
  double seconds_;
  double start_;
  std::time_t last_look_;
  Deadline* outer_;
};

}  // namespace bitmill::jinja
