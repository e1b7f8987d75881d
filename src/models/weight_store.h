// A model's weights: first listed, so that they can be checked and sized, then moved to a device all at once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "ops/device.h"

namespace bitmill {

struct Adaptation;

struct WeightId {
  size_t index = 0;
};

/// Of f32 values. The default one stands for an absent vector.
struct VectorId {
  size_t offset = 0;
  int64_t size = 0;

  explicit operator bool() const { return size > 0; }
};

struct RmsWeight {
  VectorId weight;
  float eps = 0;
};

/// A matrix of the checkpoint, and the format in which it reaches the device.
struct WeightPart {
  Matrix matrix;
  const Format* format = nullptr;
  bool transposed = false;  // `matrix` is [K, N], and is turned at load
  int alternate = -1;       // once turned, only its even (0) or odd (1) rows, or its first (2) or second (3) half

  [[nodiscard]] WeightPart rows(int64_t first, int64_t count) const { return {matrix.row_range(first, count), format}; }
  [[nodiscard]] bool is_like(const WeightPart& other) const {
    return format == other.format && matrix.scale == other.matrix.scale;
  }
};

/// What becomes a `WeightSource`.
struct WeightRecipe {
  std::vector<WeightPart> parts;
  int64_t experts = 1;
  bool gated = false;
  bool joined = false;                  // neighbours with one format are copied into one matrix
  std::shared_ptr<const void> storage;  // of the parts that do not lie in the checkpoint
  std::string role;                     // its name in GGUF within a layer, such as "ffn_down"
};

/// What the choice of a weight's device can go by.
struct WeightInfo {
  std::string name;     // of its first tensor in the checkpoint
  std::string role;     // see `WeightRecipe`
  int64_t layer = -1;   // -1: in none
  WeightSource shapes;  // as it reaches the device, but for joining; its bytes are not there yet
  int64_t bytes = 0;
};

struct LoadOptions {
  int threads = 0;                                            // 0: all cores
  std::function<void(int64_t done, int64_t total)> progress;  // bytes; called by one thread at a time; optional
  /// Optional: makes each weight, on several threads, in place of the device's `prepare`. Vectors are small, and always
  /// lie on the device.
  std::function<std::unique_ptr<Weights>(WeightId, const WeightInfo&, const WeightSource&)> prepare;
};

class WeightStore {
 public:
  /// Throws if the parts do not fit together.
  WeightId add(std::string name, int64_t layer, WeightRecipe recipe);
  VectorId add(std::span<const float> values);
  /// Before `load`. Where `change` gives an adaptation, it has appended a part to the recipe.
  void adapt(const std::function<std::shared_ptr<const Adaptation>(WeightRecipe&)>& change);
  /// Null unless these weights are loaded and adapted.
  [[nodiscard]] const Adaptation* adaptation(const WeightView& view) const;

  /// What the weights take on their devices, but for the back end's padding.
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] int64_t vector_bytes() const { return std::ssize(vectors_) * size_of(DType::f32); }
  /// By `WeightId::index`.
  [[nodiscard]] std::vector<WeightInfo> list() const;
  /// `checkpoint` is where the listed matrices lie, and must outlive the weights.
  void load(const Checkpoint& checkpoint, Device& device, const LoadOptions& options);

  [[nodiscard]] WeightView operator[](WeightId id) const { return {entries_[id.index].weights.get()}; }
  [[nodiscard]] Tensor operator[](VectorId id) const;

  /// Ids count up from 0. A recipe lasts until `load`.
  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] const WeightRecipe& recipe(WeightId id) const { return entries_[id.index].recipe; }
  /// See column_order.h. Absent for weights whose columns are in their natural order.
  [[nodiscard]] Tensor column_orders(const WeightView& view) const;
  /// For the ops that cannot gather their input.
  void require_natural_columns(const WeightView& view) const;

 private:
  struct Entry {
    WeightInfo info;
    WeightRecipe recipe;
    std::unique_ptr<Weights> weights;
    VectorId column_orders;  // as i32
    std::shared_ptr<const Adaptation> adaptation;
  };

  void prepare(Entry& entry, const Checkpoint& checkpoint, Device& device, const LoadOptions& options, int threads);
  [[nodiscard]] const Entry* with_sorted_columns(const WeightView& view) const;

  std::vector<Entry> entries_;
  std::vector<float> vectors_;  // all in one allocation
  Buffer device_vectors_;
  std::vector<size_t> sorted_entries_;  // those with column orders
};

/// "4.58 GiB", "512 MiB"
std::string memory_text(int64_t bytes);

}  // namespace bitmill
