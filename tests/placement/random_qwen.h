// Tiny dense, expert and recurrent models with random weights, in temporary Hugging Face folders.
#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "session/loaded_model.h"

namespace bitmill {

class RandomQwen {
 public:
  enum class Kind { dense, experts, recurrent };
  struct Shape {
    Kind kind = Kind::dense;
    int layers = 2;
    int kv_heads = 4;
    int experts = 8;
    unsigned seed = 1;
  };
  static constexpr int kVocab = 128;
  static constexpr int kHidden = 64;
  static constexpr int kWidth = 128;  // of an MLP, and of four heads

  explicit RandomQwen(const Shape& shape) : random_(shape.seed) {
    add("model.embed_tokens.weight", {kVocab, kHidden});
    add("lm_head.weight", {kVocab, kHidden});
    add("model.norm.weight", {kHidden});
    for (int i = 0; i < shape.layers; ++i) add_layer(shape, i);
    header_.back() = '}';
    header_.resize((header_.size() + 7) / 8 * 8, ' ');
    create_directories(folder_);
    const char* type = shape.kind == Kind::dense ? "qwen3" : shape.kind == Kind::experts ? "qwen3_moe" : "qwen3_5_text";
    std::ofstream(folder_ / "config.json") << fmt::format(
        R"({{"model_type": "{0}", "hidden_size": {1}, "intermediate_size": {2}, "moe_intermediate_size": {2},
             "num_attention_heads": 4, "num_key_value_heads": {3}, "head_dim": 32, "num_hidden_layers": {4},
             "max_position_embeddings": 256, "num_experts": {5}, "num_experts_per_tok": 2, "norm_topk_prob": true,
             "full_attention_interval": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
             "linear_num_key_heads": 2, "linear_num_value_heads": 4}})",
        type, kHidden, kWidth, shape.kv_heads, shape.layers, shape.experts);
    std::ofstream file(folder_ / "model.safetensors", std::ios::binary);
    const int64_t length = std::ssize(header_);
    file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header_;
    file.write(reinterpret_cast<const char*>(values_.data()), std::ssize(values_) * 4);
  }
  ~RandomQwen() {
    std::error_code ignored;
    remove_all(folder_, ignored);
  }
  RandomQwen(const RandomQwen&) = delete;
  RandomQwen& operator=(const RandomQwen&) = delete;

  [[nodiscard]] std::string path() const { return folder_.string(); }

 private:
  void add_layer(const Shape& shape, int layer) {
    const auto in_layer = [&](const std::string& name, const std::vector<int>& dims) {
      add(fmt::format("model.layers.{}.{}", layer, name), dims);
    };
    in_layer("input_layernorm.weight", {kHidden});
    in_layer("post_attention_layernorm.weight", {kHidden});
    if (shape.kind == Kind::recurrent && layer % 2 == 0) {
      in_layer("linear_attn.in_proj_qkv.weight", {2 * kWidth, kHidden});
      in_layer("linear_attn.in_proj_z.weight", {kWidth, kHidden});
      in_layer("linear_attn.in_proj_a.weight", {4, kHidden});
      in_layer("linear_attn.in_proj_b.weight", {4, kHidden});
      in_layer("linear_attn.conv1d.weight", {2 * kWidth, 1, 4});
      in_layer("linear_attn.A_log", {4});
      in_layer("linear_attn.dt_bias", {4});
      in_layer("linear_attn.norm.weight", {32});
      in_layer("linear_attn.out_proj.weight", {kHidden, kWidth});
    } else {
      in_layer("self_attn.q_proj.weight", {shape.kind == Kind::recurrent ? 2 * kWidth : kWidth, kHidden});
      in_layer("self_attn.k_proj.weight", {32 * shape.kv_heads, kHidden});
      in_layer("self_attn.v_proj.weight", {32 * shape.kv_heads, kHidden});
      in_layer("self_attn.o_proj.weight", {kHidden, kWidth});
      in_layer("self_attn.q_norm.weight", {32});
      in_layer("self_attn.k_norm.weight", {32});
    }
    const bool routes = shape.kind == Kind::experts;
    if (routes) in_layer("mlp.gate.weight", {shape.experts, kHidden});
    for (int e = 0; e < (routes ? shape.experts : 1); ++e) {
      const std::string mlp = routes ? fmt::format("mlp.experts.{}.", e) : "mlp.";
      in_layer(mlp + "gate_proj.weight", {kWidth, kHidden});
      in_layer(mlp + "up_proj.weight", {kWidth, kHidden});
      in_layer(mlp + "down_proj.weight", {kHidden, kWidth});
    }
  }

  void add(const std::string& name, const std::vector<int>& dims) {
    std::normal_distribution<float> value(dims.size() == 1 ? 0.5F : 0, 1 / std::sqrt(static_cast<float>(dims.back())));
    const size_t first = values_.size();
    values_.resize(first + std::accumulate(dims.begin(), dims.end(), size_t{1}, std::multiplies()));
    for (size_t i = first; i < values_.size(); ++i) values_[i] = value(random_);
    header_ += fmt::format(R"("{}": {{"dtype": "F32", "shape": [{}], "data_offsets": [{}, {}]}},)", name,
                           fmt::join(dims, ", "), first * 4, values_.size() * 4);
  }

  static inline int made = 0;
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / fmt::format("bitmill-qwen-{}-{}", getpid(), made++);
  std::mt19937 random_;
  std::string header_ = "{";
  std::vector<float> values_;
};

/// Of `tokens` fixed ids, fed `chunk` at a time.
inline std::vector<float> logits_of(Engine& engine, int tokens, int chunk) {
  std::vector<int32_t> ids(tokens);
  for (int i = 0; i < tokens; ++i) ids[i] = (37 * i + 5) % RandomQwen::kVocab;
  std::vector<float> all;
  engine.score(ids, chunk,
               [&](int64_t, std::span<const float> rows) { all.insert(all.end(), rows.begin(), rows.end()); });
  return all;
}

inline std::vector<float> logits_of(const RandomQwen& files, const ModelOptions& options, int tokens, int chunk) {
  LoadedModel model(files.path(), options);
  model.load(options);
  return logits_of(*model.make_engine(options.context, 1), tokens, chunk);
}

inline double relative_error(const std::vector<float>& got, const std::vector<float>& wanted) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(got.at(i) - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

/// The message of the `Error` that `body` throws.
template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace bitmill
