// The names of split files, such as model-00002-of-00003.gguf.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill {

struct ShardName {
  std::string stem;  // "model"
  int number = 1;    // from 1
  int count = 1;
  std::string extension;  // ".gguf"

  static std::optional<ShardName> parse(std::string_view name);
  [[nodiscard]] std::string sibling(int sibling_number) const;
};

/// Every shard of the set, in order. Throws, naming the first that `folder` lacks.
std::vector<std::filesystem::path> all_shards(const std::filesystem::path& folder, const ShardName& name);

/// The sorted names of a folder's entries that end in `extension`, but for hidden ones.
std::vector<std::string> names_in(const std::filesystem::path& folder, std::string_view extension);

/// Of `names`, the file with an MTP head for the GGUF file `model`: such as mtp-NAME-Q8_0.gguf for NAME-Q4_K_M.gguf.
std::optional<std::string> draft_head_for(const std::string& model, const std::vector<std::string>& names);

/// Of `names`, those that open a GGUF model: no later shards, projectors, draft heads or importance matrices.
std::vector<std::string> gguf_models(const std::vector<std::string>& names);

}  // namespace bitmill
