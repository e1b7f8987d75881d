// What a family uses to describe its network: settings, tensors checked against their shapes, and blocks.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "models/network.h"
#include "models/settings.h"

namespace bitmill {

/// `W x + b`. Several that share an input are one `Linear`, with their outputs side by side.
struct Linear {
  WeightId weight;
  VectorId bias;
  int64_t outputs = 0;
};

struct LinearOptions {
  bool quantizable = true;
  Arrangement arrangement = Arrangement::as_stored;
};

/// A matrix that starts with `groups` groups of rows, each with `sizes[i]` rows of kind i, in that order.
struct Interleaving {
  int64_t groups = 0;
  std::vector<int64_t> sizes;
};

/// What a family's Hugging Face files call the things that every family has.
struct Dialect {
  const char* embedding = "embed_tokens";
  const char* layers = "layers";
  const char* layer_count = "num_hidden_layers";
  const char* hidden = "hidden_size";
  const char* heads = "num_attention_heads";
  const char* context = "max_position_embeddings";
  int64_t default_context = 4096;
};

/// Reads tensors by names that leave out ".weight" and ".bias". A wrong shape or a missing tensor is an error.
/// Names also leave out what a file puts before the whole model, such as "model.", unless they start with "/".
class Builder {
 public:
  /// Reads the sizes that all families share, and the embedding.
  Builder(const Checkpoint& checkpoint, const Format* quantize, const Dialect& dialect);

  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] const Dialect& dialect() const { return dialect_; }
  /// Without those that predict further tokens, which GGUF files count too.
  [[nodiscard]] int64_t layers() const;
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int64_t hidden() const { return network_.hidden; }
  Network& network() { return network_; }

  /// Calls `describe(i)` for each layer. Meanwhile names are those within the layer, and settings are the layer's.
  void for_each_layer(const std::function<void(int64_t)>& describe);
  void add(Block block) { network_.blocks.push_back(std::move(block)); }

  /// These five take whole names, such as "attn_q.weight".
  [[nodiscard]] std::string full_name(const Name& name) const;
  [[nodiscard]] bool has(const Name& name) const;
  const StoredTensor& tensor(const Name& name, const std::vector<int64_t>& shape);
  VectorId vector(const Name& name, int64_t size, float gain = 1);
  /// Adds to the inventory, as `tensor` does by itself.
  void record(const Name& name, std::vector<int64_t> shape, std::vector<Matrix> parts);
  /// Allows a tensor that nothing reads.
  void skip(const Name& name) { read_.insert(full_name(name)); }

  struct Projection {
    Name name;
    int64_t outputs = 0;
    Interleaving interleaving;  // undone at load: all rows of the first kind come first
  };
  Linear linear(const std::vector<Projection>& parts, int64_t inputs, LinearOptions options = {});
  RmsWeight norm(const Name& name, int64_t width, float gain = 1);
  /// Adds `offset` to the weight of every norm that is read from now on.
  void offset_norms(float offset) { norm_offset_ = offset; }
  /// The head's matrix, which may be the embedding.
  void read_output();
  /// Absent if the checkpoint has none.
  VectorId bias(const std::vector<Projection>& parts);
  WeightId weights(const Name& name, WeightSource source);
  /// Whether two matrices reach the device in one format and with one tensor scale.
  [[nodiscard]] bool alike(const Matrix& a, const Matrix& b) const;

 private:
  void refuse_unread_tensors() const;

  const Checkpoint* checkpoint_;
  const Format* quantize_;
  Dialect dialect_;
  Settings settings_;
  Network network_;
  std::string root_;
  std::string prefix_;  // of the layer, after the root
  float norm_offset_ = 0;
  std::set<std::string> read_;
};

inline Name operator+(const Name& name, const std::string& suffix) { return {name.gguf + suffix, name.hf + suffix}; }

}  // namespace bitmill
