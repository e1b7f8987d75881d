// The one list of cases that every back end is tested with, and its runner.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ops/device.h"
#include "selftest/chooser.h"

namespace bitmill::selftest {

class Rig;

enum class Cost {
  tiny,      // fit for the GPU simulator
  ordinary,  // up to about a second on the reference
  huge,      // for real hardware
};

struct Case {
  std::string name;  // fields that each end in a slash, such as "matmul/Q4_K/m1/n80/k512/f32-f32/"
  Cost cost = Cost::tiny;
  std::function<void(Rig&)> body;
  /// It faults the device or runs a `Program`, so nothing else may use the device meanwhile.
  bool exclusive = false;
};

/// The cases up to `largest` whose names contain every comma-separated word of `filter`.
std::vector<Case> find_cases(Cost largest = Cost::huge, const std::string& filter = "");

/// Makes cases of any shape, type and options. Whatever it draws must pass on every device.
struct Generator {
  const char* name;
  Case (*draw)(Chooser&);
};
std::span<const Generator> generators();

/// As `find_cases`, among `count` cases that the generators draw in turn.
std::vector<Case> draw_cases(int64_t count, uint64_t seed, Cost largest = Cost::huge, const std::string& filter = "");

enum class Verdict { passed, failed, skipped };

struct Outcome {
  std::string name;
  Verdict verdict = Verdict::passed;
  double error = 0;  // of the result that came nearest to its tolerance
  double tolerance = 0;
  double seconds = 0;
  std::string message;  // why it failed or was skipped
};

struct RunOptions {
  int threads = 1;
  uint64_t seed = 0;
  /// If not, cases only make their operands and launch their ops.
  bool compare = true;
  /// Called after each case, by one thread at a time.
  std::function<void(const Outcome&)> on_done;
};

/// An exception is a failure of the case that threw it.
Outcome run_case(Device& device, const Case& test, const RunOptions& options = {});
std::vector<Outcome> run_cases(Device& device, std::span<const Case> cases, const RunOptions& options = {});

}  // namespace bitmill::selftest
