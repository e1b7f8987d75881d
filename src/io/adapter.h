// Reads a LoRA adapter: a PEFT folder, or a GGUF file as llama.cpp's converter writes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace bitmill {

constexpr int64_t kMaxAdapterRank = 1024;

/// A matrix W becomes W + B A.
struct LowRankUpdate {
  int64_t rank = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  std::vector<float> a;  // [rank, inputs]
  std::vector<float> b;  // [outputs, rank], with the adapter's scale
};

struct Adapter {
  std::string source;        // for messages
  std::string architecture;  // of a GGUF adapter, whose names and order of rows are GGUF's; empty for PEFT
  /// By the name of the model's matrix, without ".weight".
  std::map<std::string, LowRankUpdate> updates;
};

/// Throws `unsupported` for anything beyond plain LoRA that would change the results, naming it.
Adapter read_adapter(const std::filesystem::path& path);

}  // namespace bitmill
