#include "io/projector.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "io/shards.h"

namespace bitmill {

std::vector<std::string> gguf_projectors(const std::vector<std::string>& names) {
  std::vector<std::string> projectors;
  std::ranges::copy_if(names, std::back_inserter(projectors), [](const std::string& name) {
    const std::string lower = lowercase(name);
    return lower.ends_with(".gguf") &&
           (lower.find("mmproj") != std::string::npos || lower.find("projector") != std::string::npos);
  });
  const auto rank = [](const std::string& name) {
    constexpr std::array kPreferred{"f16", "q8_0", "f32"};  // the first takes in bf16
    const std::string lower = lowercase(name);
    return std::ranges::find_if(kPreferred, [&](const char* type) { return lower.find(type) != std::string::npos; }) -
           kPreferred.begin();
  };
  std::ranges::sort(projectors, {}, [&](const std::string& name) { return std::pair(rank(name), name); });
  return projectors;
}

std::optional<Checkpoint> find_projector(const Checkpoint& model, const std::function<bool(const Checkpoint&)>& suits) {
  std::filesystem::path folder = model.folder();
  // The shards of a split model are often published in a folder of their own.
  if (model.files().size() > 1 && gguf_projectors(names_in(folder, ".gguf")).empty()) folder /= "..";
  const auto name_of = [](const Checkpoint& file) { return file.metadata().string("general.name"); };
  std::vector<Checkpoint> suitable;
  for (const std::string& name : gguf_projectors(names_in(folder, ".gguf"))) {
    Checkpoint file(folder / name);
    if (!suits(file)) continue;
    if (name_of(file) && name_of(file) == name_of(model)) return file;
    suitable.push_back(std::move(file));
  }
  if (suitable.empty()) return std::nullopt;
  for (const Checkpoint& other : suitable) {
    if (name_of(other) == name_of(suitable[0])) continue;
    fail(ErrorKind::invalid_argument, "both {} and {} could be the model's projector; name one with --mmproj",
         suitable[0].path().filename().string(), other.path().filename().string());
  }
  return std::move(suitable[0]);
}

}  // namespace bitmill
