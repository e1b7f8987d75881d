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

  Json tree;  // here `model.vocab` and `model.merges` are empty
  std::vector<std::pair<std::string_view, int64_t>> vocabulary;
  std::vector<MergeRule> merges;
  std::vector<double> scores;  // if the vocabulary is Unigram's, a list

 private:
  // What the lists point into.
  MappedFile file_;
  std::deque<std::string> unescaped_;
};

}  // namespace bitmill::text
