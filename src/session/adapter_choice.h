// The names of a model's LoRA adapters.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace bitmill {

struct NamedAdapter {
  std::string name;
  std::string source;  // a path or a hub name
};

/// From `ModelOptions::lora`. Throws if there are too many, or two have one name.
std::vector<NamedAdapter> name_adapters(std::span<const std::string> arguments);
/// `Request::adapter` for `GenerateOptions::lora`.
int32_t choose_adapter(std::span<const NamedAdapter> adapters, const std::optional<std::string>& name);

}  // namespace bitmill
