#include "session/adapter_choice.h"

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "engine/request.h"
#include "io/paths.h"
#include "models/adapters.h"

namespace bitmill {

std::vector<NamedAdapter> name_adapters(std::span<const std::string> arguments) {
  if (std::ssize(arguments) > kMaxAdapters) {
    fail(ErrorKind::invalid_argument, "there are {} adapters; the limit is {}", arguments.size(), kMaxAdapters);
  }
  std::vector<NamedAdapter> adapters;
  for (const std::string& argument : arguments) {
    std::error_code ignored;
    const size_t mark = argument.find('=');
    const bool is_named = mark > 0 && mark < argument.find('/') && !std::filesystem::exists(argument, ignored);
    const NamedAdapter adapter = is_named ? NamedAdapter{argument.substr(0, mark), argument.substr(mark + 1)}
                                          : NamedAdapter{public_name(argument), argument};
    if (std::ranges::count(adapters, adapter.name, &NamedAdapter::name) > 0) {
      fail(ErrorKind::invalid_argument, "two adapters have the name {}; give one as NAME=PATH", adapter.name);
    }
    adapters.push_back(adapter);
  }
  return adapters;
}

int32_t choose_adapter(std::span<const NamedAdapter> adapters, const std::optional<std::string>& name) {
  if (!name) return 0;
  if (name->empty()) return kNoAdapter;
  const auto found = std::ranges::find(adapters, *name, &NamedAdapter::name);
  if (found == adapters.end()) fail(ErrorKind::invalid_argument, "the model has no adapter named {}", *name);
  return static_cast<int32_t>(found - adapters.begin());
}

}  // namespace bitmill
