// What a tower's family uses to describe it: a table of names like that of `Family`, and checked look-ups through it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bitmill/activation.h"
#include "models/builder.h"
#include "models/vision/tower.h"

namespace bitmill {

class TowerReader;

struct TowerFamily {
  std::string_view projector;  // GGUF's projector_type
  Names architectures;         // of the GGUF models that it serves
  Names model_types;
  void (*describe)(TowerReader& reader) = nullptr;
  /// Rows that come before those that all towers have (reader.cpp). A key of GGUF follows "clip.vision."; one of a
  /// folder is a path in config.json, where "processor" stands for the image processor's settings.
  std::vector<Setting> settings;
  Names roots;  // what a folder may put before the tower's names, unless they start with "/"
  /// A "#" stands for the layer.
  std::vector<TensorName> tensors;
};

class TowerReader {
 public:
  TowerReader(const Checkpoint& file, const TowerFamily& family, const Format* format);

  Tower& tower() { return tower_; }
  [[nodiscard]] bool is_gguf() const { return file_->kind() == CheckpointKind::gguf; }
  [[nodiscard]] int64_t hidden() const { return tower_.hidden; }
  void add(Tower::Stage stage) { tower_.stages.push_back(std::move(stage)); }
  void add(const Block& block);
  /// Meanwhile "#" is the layer. A tensor of the layer that `describe` leaves unread is refused.
  void for_each_layer(const std::function<void(int64_t)>& describe);

  /// Empty if the setting is absent and has no fallback. True is 1.
  [[nodiscard]] std::vector<double> numbers(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] int64_t count(std::string_view name, int64_t most = 1 << 16) const;
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] Activation activation() const;
  [[noreturn]] void refuse(std::string_view name, const std::string& problem) const;

  /// These take whole names, such as "v.blk.#.ln1.weight".
  [[nodiscard]] bool has(const std::string& name) const { return file_->contains(stored_name(name)); }
  [[nodiscard]] const std::vector<int64_t>& shape_of(const std::string& name) const;
  /// All its values as rows of `cols`. Without `rows`, there may be any number.
  Matrix matrix(const std::string& name, std::optional<int64_t> rows, int64_t cols);
  [[nodiscard]] std::vector<float> floats(const Matrix& matrix) const;
  std::vector<float> floats(const std::string& name, int64_t size) { return floats(matrix(name, 1, size)); }
  VectorId vector(const std::string& name, int64_t size) { return tower_.weights.add(floats(name, size)); }

  /// The rest take names without ".weight" and ".bias".
  [[nodiscard]] int64_t outputs_of(const std::string& name) const;
  WeightPart part(const std::string& name, int64_t outputs, int64_t inputs);
  WeightId weights(const std::string& name, WeightRecipe recipe);
  /// Several lie side by side. Each has `outputs`, and a bias if the first has.
  Linear linear(const std::vector<std::string>& names, int64_t outputs, int64_t inputs);
  Linear linear(const char* name, int64_t outputs, int64_t inputs) {
    return linear(std::vector<std::string>{name}, outputs, inputs);
  }

 private:
  [[nodiscard]] const Setting& setting(std::string_view name) const;
  [[nodiscard]] const Json* find_json(const Setting& row) const;
  [[nodiscard]] std::string stored_name(const std::string& name) const;

  const Checkpoint* file_;
  const TowerFamily* family_;
  const Format* format_;
  std::shared_ptr<const Json> config_;
  Tower tower_;
  int64_t layer_ = -1;
  std::set<std::string> read_;
};

/// The tensors of CLIP's encoder, which SigLIP and its users share, after the family's own.
std::vector<TensorName> with_clip_tensors(std::vector<TensorName> own);

TowerFamily clip_tower();
TowerFamily siglip_tower();
TowerFamily smolvlm_tower();
TowerFamily qwen_tower();
TowerFamily gemma3_tower();
TowerFamily gemma4_tower();
TowerFamily gemma4_unified_tower();

}  // namespace bitmill
