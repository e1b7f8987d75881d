// Turns the text of an option into its value.
#include "apps/options.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <type_traits>

#include "base/byte_size.h"
#include "base/error.h"

namespace bitmill::cli {
namespace {

template <class T>
T parse_number(const std::string& text, Bounds bounds) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, status] = std::from_chars(text.data(), end, value);
  if (status == std::errc::result_out_of_range) throw UsageError(fmt::format("{} is out of range", text));
  if (status != std::errc{} || stop != end) {
    throw UsageError(fmt::format("'{}' is not {}", text, std::is_integral_v<T> ? "a whole number" : "a number"));
  }
  const auto number = static_cast<double>(value);
  if (number >= bounds.low && number <= bounds.high) return value;
  if (bounds.high == Bounds{}.high) throw UsageError(fmt::format("{} is not {} or more", text, bounds.low));
  throw UsageError(fmt::format("{} is not between {} and {}", text, bounds.low, bounds.high));
}

template <class T>
const char* type_name() {
  return std::is_integral_v<T> ? "N" : "X";
}

}  // namespace

Option& Option::once() {
  repeats = true;
  set = [first = set, is_set = std::make_shared<bool>()](const std::string& text) {
    if (std::exchange(*is_set, true)) throw UsageError("only one file is read, and two are named");
    first(text);
  };
  return *this;
}

void Options::flag(std::string names, bool& value, std::string help) {
  push({std::move(names), std::move(help), "", "", [&value](const std::string&) { value = true; }});
}

Option& Options::add(std::string names, std::string& value, std::string help) {
  return push({std::move(names), std::move(help), "TEXT", value, [&value](const std::string& text) { value = text; }});
}

Option& Options::add(std::string names, std::optional<std::string>& value, std::string help) {
  return push({std::move(names), std::move(help), "TEXT", "", [&value](const std::string& text) { value = text; }});
}

Option& Options::repeated(std::string names, std::vector<std::string>& values, std::string help) {
  const auto set = [&values](const std::string& text) { values.push_back(text); };
  return push({std::move(names), std::move(help) + "; may be repeated", "TEXT", "", set, false, /*repeats=*/true});
}

Option& Options::size(std::string names, int64_t& value, std::string help) {
  const auto set = [&value](const std::string& text) {
    try {
      value = parse_byte_size(text);
    } catch (const Error& error) {
      throw UsageError(error.what());
    }
  };
  return push({std::move(names), std::move(help), "SIZE", "", set});
}

Option& Options::choice(std::string names, std::string& value, std::string help, std::vector<std::string> choices) {
  std::string list;
  for (const std::string& item : choices) list += (list.empty() ? "" : "|") + item;
  const auto set = [&value, list, choices = std::move(choices)](const std::string& text) {
    if (std::ranges::find(choices, text) == choices.end()) {
      throw UsageError(fmt::format("'{}' is not one of {}", text, list));
    }
    value = text;
  };
  return push({std::move(names), std::move(help), list, value, set});
}

template <class T>
Option& Options::add(std::string names, T& value, std::string help, Bounds bounds) {
  return push({std::move(names), std::move(help), type_name<T>(), value == 0 ? "" : fmt::format("{}", value),
               [&value, bounds](const std::string& text) { value = parse_number<T>(text, bounds); }});
}

template <class T>
Option& Options::add(std::string names, std::optional<T>& value, std::string help, Bounds bounds) {
  return push({std::move(names), std::move(help), type_name<T>(), "",
               [&value, bounds](const std::string& text) { value = parse_number<T>(text, bounds); }});
}

template Option& Options::add(std::string, int&, std::string, Bounds);
template Option& Options::add(std::string, int64_t&, std::string, Bounds);
template Option& Options::add(std::string, uint64_t&, std::string, Bounds);
template Option& Options::add(std::string, float&, std::string, Bounds);
template Option& Options::add(std::string, std::optional<int>&, std::string, Bounds);
template Option& Options::add(std::string, std::optional<int64_t>&, std::string, Bounds);
template Option& Options::add(std::string, std::optional<uint64_t>&, std::string, Bounds);
template Option& Options::add(std::string, std::optional<float>&, std::string, Bounds);

Option& Options::add(std::string names, std::vector<int64_t>& values, std::string help, Bounds bounds) {
  std::string fallback;
  for (const int64_t value : values) fallback += fmt::format("{}{}", fallback.empty() ? "" : ",", value);
  const auto set = [&values, bounds](const std::string& text) {
    values.clear();
    for (size_t first = 0; first <= text.size();) {
      const size_t comma = std::min(text.find(',', first), text.size());
      while (first < comma && text[first] == ' ') ++first;
      values.push_back(parse_number<int64_t>(text.substr(first, comma - first), bounds));
      first = comma + 1;
    }
  };
  return push({std::move(names), std::move(help), "N,...", fallback, set});
}

void DeviceOptions::declare(Options& options) {
  options.add("--device", device,
              "auto, cuda, cuda:N, metal, cpu, ref or sim; for a model also several, as cuda:0,cuda:1");
  options.add("-t,--threads", threads, "CPU threads (default: all cores)", {0, 1024});
}

void add_gpu_memory_option(Options& options, int64_t& bytes) {
  options.size("--gpu-memory", bytes, "The most to take of each GPU, such as 10G (default: what is free)");
}

void add_model_argument(Options& options, std::string& model) {
  options.add("MODEL", model, "A GGUF file, a folder of safetensors, or a hub name: owner/repo[:Q4_K_M]").required =
      true;
}

}  // namespace bitmill::cli
