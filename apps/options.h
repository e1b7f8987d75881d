// How a command declares its options. The parser behind this is slow to compile, so only command_line.cpp sees it.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace bitmill::cli {

/// A command line that does not parse: exit code 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The numbers that an option accepts, ends included.
struct Bounds {
  double low = std::numeric_limits<double>::lowest();
  double high = std::numeric_limits<double>::max();
};

struct Option {
  std::string names;  // "-o,--output", or a bare word such as "MODEL" for a positional argument
  std::string help;
  std::string type;  // shown in the help; empty for a flag
  std::string fallback;
  std::function<void(const std::string&)> set;  // throws UsageError
  bool required = false;
  bool repeats = false;  // `set` gets each value, and not just the last

  /// For an input of which one might expect several to be read: a second is an error, and does not replace the first.
  Option& once();
};

/// Each `add` binds a variable that outlives the parse. Its present value is the default. Lists are comma-separated.
class Options {
 public:
  void flag(std::string names, bool& value, std::string help);
  Option& add(std::string names, std::string& value, std::string help);
  Option& add(std::string names, std::optional<std::string>& value, std::string help);
  Option& repeated(std::string names, std::vector<std::string>& values, std::string help);
  /// In bytes, from "10G" or "512M".
  Option& size(std::string names, int64_t& value, std::string help);
  Option& choice(std::string names, std::string& value, std::string help, std::vector<std::string> choices);

  /// T is int, int64_t, uint64_t or float.
  template <class T>
  Option& add(std::string names, T& value, std::string help, Bounds bounds = {});
  template <class T>
  Option& add(std::string names, std::optional<T>& value, std::string help, Bounds bounds = {});
  Option& add(std::string names, std::vector<int64_t>& values, std::string help, Bounds bounds = {});

  [[nodiscard]] const std::vector<Option>& all() const { return options_; }

 private:
  Option& push(Option option) { return options_.emplace_back(std::move(option)); }

  std::vector<Option> options_;
};

/// `--device` and `-t`.
struct DeviceOptions {
  std::string device = "auto";
  int threads = 0;

  void declare(Options& options);
};

/// `--gpu-memory`.
void add_gpu_memory_option(Options& options, int64_t& bytes);

/// The required positional MODEL.
void add_model_argument(Options& options, std::string& model);

}  // namespace bitmill::cli
