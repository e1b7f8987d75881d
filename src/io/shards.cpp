#include "io/shards.h"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "base/error.h"
#include "base/strings.h"
#include "io/limits.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPattern = "-00000-of-00000";

/// 0 unless all of `digits` is a number.
int number_in(std::string_view digits) {
  int value = 0;
  const char* const end = std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  return end == digits.data() + digits.size() ? value : 0;
}

std::string file_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

/// Only its folder or the start of its name marks a draft: a model that includes its head often has MTP further on.
bool is_draft(const std::string& lower, const std::string& kind) {
  const std::string name = file_name(lower);
  return ("/" + lower).find("/" + kind + "/") != std::string::npos ||
         (name.starts_with(kind) && name.find_first_of("-_.", kind.size()) == kind.size());
}

/// A vision projector, an importance matrix or a draft head, which are published beside the model that they serve.
bool is_accessory(const std::string& lower) {
  const std::string path = "/" + lower;
  const auto has = [&](const std::string& part) { return path.find(part) != std::string::npos; };
  const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  for (const char* kind : {"mtp", "dflash", "eagle3", "dspark"}) {
    if (is_draft(lower, kind)) return true;
  }
  return has("mmproj") || has("projector") || name.starts_with("imatrix") || name.ends_with("imatrix.gguf");
}

}  // namespace

std::optional<ShardName> ShardName::parse(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos || dot < kPattern.size()) return std::nullopt;
  const size_t start = dot - kPattern.size();
  ShardName shard{std::string(name.substr(0, start)), number_in(name.substr(start + 1, 5)),
                  number_in(name.substr(dot - 5, 5)), std::string(name.substr(dot))};
  const bool valid = shard.number >= 1 && shard.number <= shard.count && shard.count <= limits::kShards;
  return valid && shard.sibling(shard.number) == name ? std::optional(shard) : std::nullopt;
}

std::string ShardName::sibling(int sibling_number) const {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, sibling_number, count, extension);
}

std::vector<fs::path> all_shards(const fs::path& folder, const ShardName& name) {
  std::vector<fs::path> paths;
  for (int number = 1; number <= name.count; ++number) {
    paths.push_back(folder / name.sibling(number));
    if (std::error_code ignored; !fs::exists(paths.back(), ignored)) {
      fail(ErrorKind::bad_file, "{} is missing (shard {} of {}); download it into the same folder",
           paths.back().string(), number, name.count);
    }
  }
  return paths;
}

std::vector<std::string> names_in(const fs::path& folder, std::string_view extension) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::string name = entry->path().filename().string();
    if (name.ends_with(extension) && !name.starts_with('.')) names.push_back(std::move(name));
  }
  if (error) fail(ErrorKind::bad_file, "cannot list {}: {}", folder.string(), error.message());
  std::sort(names.begin(), names.end());
  return names;
}

// A head's name is its model's and then its format. The longest name that fits wins, then the model's format or Q8_0.
std::optional<std::string> draft_head_for(const std::string& model, const std::vector<std::string>& names) {
  const std::string wanted = file_name(lowercase(model));
  std::optional<std::string> best;
  std::tuple<size_t, bool, bool> best_rank;
  for (const std::string& name : names) {
    const std::string lower = lowercase(name);
    if (!lower.ends_with(".gguf") || !is_draft(lower, "mtp") || name == model) continue;
    std::string stem = file_name(lower.substr(0, lower.rfind('.')));
    if (stem.starts_with("mtp")) stem.erase(0, 4);
    const size_t dash = stem.rfind('-');
    const std::string format = stem.substr(dash + 1);
    stem.resize(dash == std::string::npos ? 0 : dash);
    if (stem.ends_with("-mtp")) stem.resize(stem.size() - 4);
    const std::tuple rank{stem.size(), wanted.find(format) != std::string::npos, format == "q8_0"};
    if (!wanted.starts_with(stem) || (best && rank <= best_rank)) continue;
    best = name;
    best_rank = rank;
  }
  return best;
}

std::vector<std::string> gguf_models(const std::vector<std::string>& names) {
  std::vector<std::string> models;
  for (const std::string& name : names) {
    const std::string lower = lowercase(name);
    const std::optional<ShardName> shard = ShardName::parse(name);
    if (lower.ends_with(".gguf") && !is_accessory(lower) && (!shard || shard->number == 1)) models.push_back(name);
  }
  return models;
}

}  // namespace bitmill
