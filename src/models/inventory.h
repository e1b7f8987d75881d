// What a family found in a checkpoint: all that a writer needs, beside the family's table.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/family.h"
#include "quant/matrix.h"

namespace bitmill {

struct Inventory {
  static constexpr int64_t kNoLayer = -1;

  struct Tensor {
    std::string name;  // in GGUF, within its layer
    int64_t layer = kNoLayer;
    std::vector<int64_t> shape;         // with no rewrite
    std::vector<Matrix> parts;          // as stored: one, or one for each expert
    const Format* quantized = nullptr;  // what floats become at load, if anything

    [[nodiscard]] std::string gguf_name() const {
      return layer < 0 ? name : "blk." + std::to_string(layer) + "." + name;
    }
  };
  struct Rotary {
    std::string kind;  // of scaling; empty if there is none
    int64_t head_dim = 0;
    double base = 0;
    std::vector<double> frequencies;
    double magnitude = 1;
  };

  std::vector<Tensor> tensors;                                           // in the order of reading
  std::map<std::string, std::vector<float>> gguf_tensors;                // vectors that GGUF has in place of settings
  std::map<std::string_view, std::map<int64_t, SettingValue>> settings;  // by name, then by layer
  std::optional<Rotary> rotary;
  std::optional<Rotary> sliding_rotary;
  std::map<Flavor, std::string> obstacles;  // why the model cannot be written as that kind of file

  /// A count in the first layer that has it, or 0.
  [[nodiscard]] int64_t count(std::string_view name) const {
    return settings.contains(name) ? std::get<int64_t>(settings.at(name).begin()->second) : 0;
  }
};

}  // namespace bitmill
