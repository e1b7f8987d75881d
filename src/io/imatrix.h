// An importance matrix: how large the inputs of a model's matrices were, over some text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace bitmill {

struct ImportanceMatrix {
  struct Entry {
    std::vector<float> sums;    // of each input's squares, for one expert after another; finite, and not negative
    std::vector<float> counts;  // of the rows in those sums: one for each expert, or one for all
  };

  std::map<std::string, Entry> entries;  // by a tensor's name in GGUF
  std::vector<std::string> datasets;
  int64_t chunks = 0;
  int64_t chunk_tokens = 0;
};

/// From either of llama-imatrix's kinds of file: GGUF, or its older ".dat".
ImportanceMatrix read_imatrix(const std::filesystem::path& path);

}  // namespace bitmill
