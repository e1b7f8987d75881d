// What a family uses to describe its network: settings, tensors checked against their shapes, and blocks.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/inventory.h"
#include "models/mixes.h"
#include "models/network.h"
#include "models/settings.h"

namespace bitmill {

/// `W x + b`. Several that share an input are one `Linear`, with their outputs side by side.
struct Linear {
  WeightId weight;
  VectorId bias;
  int64_t outputs = 0;
};

/// A matrix, by its name without ".weight" and ".bias".
struct Projection {
  std::string name;
  int64_t outputs = 0;
  /// If set, the matrix starts with this many groups of rows, each with `sizes[i]` rows of kind i. They are sorted at
  /// load, so that all rows of the first kind come first.
  int64_t groups = 0;
  std::vector<int64_t> sizes;
};

/// What may come before a folder's names.
std::span<const char* const> model_roots();

/// The context for which a model is described when it is only to be written.
constexpr int64_t kLongestContext = INT64_MAX;

/// Tensors and settings go by their names in the family's table. A wrong shape or a missing tensor is an error.
class Builder {
 public:
  enum class Reads { model, sizes };

  /// Reads the sizes that all families share. For the model, it then reads the embedding and runs the family's
  /// function.
  Builder(const Checkpoint& checkpoint, const NetworkOptions& options, Reads reads = Reads::model);

  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] const NetworkOptions& options() const { return options_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int64_t hidden() const { return network_.hidden; }
  /// Without those that predict further tokens, which GGUF files count too.
  [[nodiscard]] int64_t layers() const { return layers_; }
  Network& network() { return network_; }
  Inventory& inventory() { return inventory_; }

  /// Calls `describe(i)` for each layer. Meanwhile names are those within the layer, and settings are the layer's.
  void for_each_layer(const std::function<void(int64_t)>& describe);
  /// The same for the layer of a draft head, which follows the model's.
  void in_head_layer(const std::function<void()>& describe);
  [[nodiscard]] bool has_head_layer() const;
  /// The same for a second stack, such as an encoder's. GGUF numbers its layers on from the first one's.
  void for_each_layer_of(const std::string& stack, int64_t count, const std::function<void()>& describe);
  void add(Block block) { network_.blocks.push_back(std::move(block)); }

  /// What is stated is what `quantize` writes, under the name that the table has for the output.
  void state(std::string_view name, SettingValue value);
  /// These read a setting as `Settings` does, and state it.
  int64_t count(std::string_view name, std::optional<int64_t> fallback = {});
  double real(std::string_view name);
  bool flag(std::string_view name);
  /// The model runs, but that kind of file cannot hold it.
  void cannot_write(Flavor file, std::string reason) { inventory_.obstacles.emplace(file, std::move(reason)); }

  /// These take whole names, such as "attn_q.weight".
  [[nodiscard]] bool has(const std::string& name) const { return checkpoint_->contains(stored_name(name)); }
  [[nodiscard]] int64_t rows_of(const std::string& name) const;
  [[nodiscard]] bool is_rewritten(Change change, std::string_view name) const;
  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape);
  VectorId vector(const std::string& name, int64_t size, float gain = 1);
  /// What the checkpoint calls it, with `expert` for a "#".
  [[nodiscard]] std::string stored_name(const std::string& name, int64_t expert = 0) const;
  /// Allows a tensor that nothing reads.
  void skip(const std::string& name, int64_t expert = 0) { read_.insert(stored_name(name, expert)); }

  /// The rest take names without ".weight" and ".bias". A shape is [outputs, inputs], or that for each of its experts.
  std::vector<WeightPart> matrices(const std::string& name, const std::vector<int64_t>& shape);
  /// If the file has `fused`, then within this layer `parts` are its rows. Without `experts` it is one matrix.
  void split(const std::string& fused, const std::vector<Projection>& parts, int64_t inputs, int64_t experts = 0);
  /// The same for a stack whose rows are those of two others in turn, each of `shape`.
  void split_alternating(const std::string& fused, const std::array<std::string, 2>& parts, std::vector<int64_t> shape);
  /// If the file has a tensor `single` for each expert, then within this layer `stack` is all of them.
  void gather(const std::string& single, const std::string& stack, const std::vector<int64_t>& shape);
  /// With `joined`, neighbours of one format are copied into one matrix.
  Linear linear(const std::vector<Projection>& parts, int64_t inputs, bool joined = false);
  /// Absent if the checkpoint has none.
  VectorId bias(const std::vector<Projection>& parts);
  /// The same for a stack: one expert's after another's.
  VectorId expert_biases(const std::string& name, int64_t experts, int64_t outputs);
  RmsWeight norm(const std::string& name, int64_t width, float gain = 1);
  WeightId weights(const std::string& name, WeightRecipe recipe);
  /// The head's matrix, which may be the embedding.
  void read_output();

 private:
  struct Found {
    std::string stored_name;
    std::vector<Matrix> parts;
    bool transposed = false;
    int alternate = -1;  // as in `WeightPart`
  };

  [[nodiscard]] std::string head_prefix() const;
  Found find_stored(const std::string& name, std::vector<int64_t> shape, int64_t expert = 0);
  /// Finds it, as a piece or as stored, and adds it to the inventory.
  Found take(const std::string& name, const std::vector<int64_t>& shape);
  /// What the last tensor of the inventory becomes at load, if it is of floats. Null if it stays as it is.
  [[nodiscard]] const Format* quantized_format(const Found& found) const;
  void refuse_unread_tensors() const;
  void refuse_other_heads() const;

  const Checkpoint* checkpoint_;
  NetworkOptions options_;
  Settings settings_;
  Flavor kind_ = kGguf;
  MixPlan mix_;
  Network network_;
  Inventory inventory_;
  int64_t layers_ = 0;
  int64_t layer_ = Inventory::kNoLayer;
  std::string prefix_;  // of the model, or of the layer
  std::map<std::string, Found> pieces_;
  std::set<std::string> read_;
};

}  // namespace bitmill
