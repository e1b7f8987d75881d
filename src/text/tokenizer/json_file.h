// tokenizer.json, parsed. Its two long lists stay out of the JSON tree, which would take most of the loading time.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/mapped_file.h"
#include "io/json.h"
#include "text/tokenizer/word_model.h"

namespace bitmill::text {

class TokenizerFile {
 public:
  /// Throws `bad_file` unless the file is valid JSON and the two lists are well formed.
  explicit TokenizerFile(const std::filesystem::path& path);
  /// Call it once the lists have been used, since they point into the file.
  void require_intact() const { file_.require_intact(); }

  Json tree;  // here `model.vocab` is empty if it is an object, and `model.merges` if it is an array
  std::vector<std::pair<std::string_view, int64_t>> vocabulary;
  std::vector<MergeRule> merges;

 private:
  // What the lists point into.
  MappedFile file_;
  std::deque<std::string> unescaped_;
};

}  // namespace bitmill::text
