// `bitmill selftest`: every op and format on one device, against the reference.
#include "selftest/selftest.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>

#include "apps/command.h"
#include "apps/output.h"
#include "backends/devices.h"
#include "base/error.h"
#include "base/parallel.h"

namespace bitmill::cli {
namespace {

using selftest::Cost;
using selftest::Outcome;
using selftest::Verdict;

int64_t count(std::span<const Outcome> outcomes, Verdict verdict) {
  return std::ranges::count(outcomes, verdict, &Outcome::verdict);
}

std::string line_of(const Outcome& outcome) {
  constexpr std::array kVerdicts{"ok", "FAILED", "skipped"};
  return fmt::format("{:<8}{:<88} {:.1e} of {:.1e} {:6.2f} s{}{}\n", kVerdicts.at(static_cast<size_t>(outcome.verdict)),
                     outcome.name, outcome.error, outcome.tolerance, outcome.seconds,
                     outcome.message.empty() ? "" : "\n        ", outcome.message);
}

void print_summary(const std::vector<Outcome>& outcomes) {
  std::map<std::string, std::vector<Outcome>> families;
  for (const Outcome& outcome : outcomes) families[outcome.name.substr(0, outcome.name.find('/'))].push_back(outcome);
  const auto print_row = [](std::string_view name, const std::vector<Outcome>& group) {
    double share = 0;
    for (const Outcome& outcome : group) {
      if (outcome.tolerance > 0) share = std::max(share, outcome.error / outcome.tolerance);
    }
    print(fmt::format("{:<12}{:>8}{:>8}{:>8}{:>26.3g}\n", name, count(group, Verdict::passed),
                      count(group, Verdict::failed), count(group, Verdict::skipped), share));
  };
  print(fmt::format("{:<12}{:>8}{:>8}{:>8}{:>26}\n", "op", "passed", "failed", "skipped", "worst error / tolerance"));
  for (const auto& [name, group] : families) print_row(name, group);
  print_row("all", outcomes);
  for (const Verdict verdict : {Verdict::skipped, Verdict::failed}) {
    for (const Outcome& outcome : outcomes) {
      if (outcome.verdict == verdict) print(line_of(outcome));
    }
  }
}

class Selftest final : public Command {
 public:
  void declare(Options& options) override {
    device_.declare(options);
    options.add("--filter", filter_, "Run the cases whose names contain all of these comma-separated words");
    options.choice("--size", size_, "The largest cases to run; auto is tiny on sim, huge on a GPU, else ordinary",
                   {"auto", "tiny", "ordinary", "huge"});
    options.add("--random", random_, "Run this many cases of random shapes and options, instead of the list",
                {0, 1'000'000});
    options.add("--seed", seed_, "Another seed gives other data, and other random cases");
    options.add("-j,--jobs", jobs_, "Cases to run at once; 0 is one for each core", {0, 1024});
    options.flag("-v,--verbose", verbose_, "Print each case as it ends");
    options.flag("--list", list_, "Print the names of the cases and run none");
  }

  void run() override {
    const std::unique_ptr<Device> device = open_device(device_.device, device_.threads);
    const Cost size = largest(device->name());
    const std::vector<selftest::Case> cases =
        random_ > 0 ? selftest::draw_cases(random_, seed_, size, filter_) : selftest::find_cases(size, filter_);
    if (cases.empty()) fail(ErrorKind::invalid_argument, "no case of this size matches '{}'; see --list", filter_);
    if (list_) {
      for (const selftest::Case& test : cases) print(test.name + "\n");
      return;
    }
    print(fmt::format("{}: {}\n", device->name(), device->description()));
    ProgressBar progress("selftest");
    int64_t done = 0;
    const auto on_done = [&](const Outcome& outcome) {
      verbose_ ? print(line_of(outcome)) : progress.update(++done, std::ssize(cases));
    };
    const std::vector<Outcome> outcomes =
        run_cases(*device, cases, {.threads = jobs_ > 0 ? jobs_ : usable_cores(), .seed = seed_, .on_done = on_done});
    progress.clear();
    print_summary(outcomes);
    if (const int64_t failed = count(outcomes, Verdict::failed); failed > 0) {
      fail(ErrorKind::device, "{} of {} cases failed on {}", failed, cases.size(), device->name());
    }
  }

 private:
  [[nodiscard]] Cost largest(const std::string& device) const {
    if (size_ == "tiny" || (size_ == "auto" && device.starts_with("sim"))) return Cost::tiny;
    return size_ == "huge" || (size_ == "auto" && device.starts_with("cuda")) ? Cost::huge : Cost::ordinary;
  }

  DeviceOptions device_;
  std::string filter_;
  std::string size_ = "auto";
  uint64_t seed_ = 0;
  int random_ = 0;
  int jobs_ = 0;
  bool verbose_ = false;
  bool list_ = false;
};

}  // namespace

std::unique_ptr<Command> make_selftest() { return std::make_unique<Selftest>(); }

}  // namespace bitmill::cli
