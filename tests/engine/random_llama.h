// A tiny Llama with random weights, in a temporary Hugging Face folder.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace bitmill {

class RandomLlama {
 public:
  static constexpr int kVocab = 96;
  static constexpr int kHidden = 32;
  static constexpr int kLayers = 2;
  static constexpr int kContext = 1 << 16;

  struct Dflash {};

  /// With a `window`, the first layer slides.
  explicit RandomLlama(int window = 0) {
    add("model.embed_tokens", {kVocab, kHidden});
    add("lm_head", {kVocab, kHidden});
    add("model.norm", {kHidden});
    add_layers("model.");
    write(
        fmt::format(R"("model_type": "llama", "sliding_window": {}, "layer_types": ["{}_attention", "full_attention"])",
                    window, window > 0 ? "sliding" : "full"));
  }
  /// A draft for that model instead, which reads the output of its first layer.
  explicit RandomLlama(Dflash /*kind*/) {
    add("fc", {kHidden, kHidden});
    for (const char* name : {"hidden_norm", "norm"}) add(name, {kHidden});
    add_layers("");
    for (int i = 0; i < kLayers; ++i) {
      for (const char* name : {"q", "k"}) add(fmt::format("layers.{}.self_attn.{}_norm", i, name), {kHidden / 2});
    }
    write(R"("model_type": "qwen3", "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"],
             "block_size": 8, "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0]})");
  }
  ~RandomLlama() {
    std::error_code ignored;
    remove_all(folder_, ignored);
  }
  RandomLlama(const RandomLlama&) = delete;
  RandomLlama& operator=(const RandomLlama&) = delete;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::span<const float> embedding(int token) const {
    return std::span(values_).subspan(token * size_t{kHidden}, kHidden);
  }

 private:
  void add_layers(const char* root) {
    for (int i = 0; i < kLayers; ++i) {
      const std::string layer = fmt::format("{}layers.{}.", root, i);
      for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(layer + name, {kHidden});
      for (const char* name : {"q", "k", "v", "o"}) add(layer + "self_attn." + name + "_proj", {kHidden, kHidden});
      for (const char* name : {"gate", "up", "down"}) add(layer + "mlp." + name + "_proj", {kHidden, kHidden});
    }
  }

  void write(const std::string& settings) {
    header_.back() = '}';
    create_directories(folder_);
    std::ofstream(folder_ / "config.json") << fmt::format(
        R"({{"hidden_size": {0}, "intermediate_size": {0}, "num_attention_heads": 2, "num_hidden_layers": {1},
             "max_position_embeddings": {2}, {3}}})",
        kHidden, kLayers, kContext, settings);
    std::ofstream file(folder_ / "model.safetensors", std::ios::binary);
    const int64_t length = std::ssize(header_);
    file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header_;
    file.write(reinterpret_cast<const char*>(values_.data()), std::ssize(values_) * 4);
  }

  void add(const std::string& name, const std::vector<int>& shape) {
    const bool is_norm = shape.size() == 1;
    std::normal_distribution<float> value(is_norm ? 1 : 0, 1.5F / std::sqrt(float{kHidden}));
    const size_t first = values_.size();
    for (int i = 0; i < shape[0] * (is_norm ? 1 : shape[1]); ++i) values_.push_back(value(random_));
    header_ += fmt::format(R"("{}.weight": {{"dtype": "F32", "shape": [{}{}], "data_offsets": [{}, {}]}},)", name,
                           shape[0], is_norm ? "" : fmt::format(", {}", shape[1]), first * 4, values_.size() * 4);
  }

  static inline int made = 0;
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / fmt::format("bitmill-llama-{}-{}", getpid(), made++);
  std::mt19937 random_{1};
  std::string header_ = "{";
  std::vector<float> values_;
};

}  // namespace bitmill
