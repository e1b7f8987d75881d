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

/// Reads tensors by names that leave out ".weight" and ".bias". A wrong shape or a missing tensor is an error.
class Builder {
 public:
  /// Reads the sizes that all families share, the embedding and the head.
  Builder(const Checkpoint& checkpoint, const Format* quantize);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int64_t hidden() const { return network_.hidden; }
  Network& network() { return network_; }

  /// Calls `describe(i)` for each layer. Meanwhile names are those within the layer, and settings are the layer's.
  void for_each_layer(const std::function<void(int64_t)>& describe);
  void add(Block block) { network_.blocks.push_back(std::move(block)); }

  /// These three take whole names, such as "attn_q.weight".
  [[nodiscard]] std::string full_name(const Name& name) const;
  [[nodiscard]] bool has(const Name& name) const;
  const StoredTensor& tensor(const Name& name, const std::vector<int64_t>& shape);

  struct Projection {
    Name name;
    int64_t outputs = 0;
  };
  Linear linear(const std::vector<Projection>& parts, int64_t inputs, bool quantizable = true);
  RmsWeight norm(const Name& name, int64_t width);
  /// Absent if the checkpoint has none.
  VectorId bias(const std::vector<Projection>& parts);
  WeightId weights(const Name& name, WeightSource source);
  /// Whether two matrices reach the device in one format and with one tensor scale.
  [[nodiscard]] bool alike(const Matrix& a, const Matrix& b) const;

 private:
  void read_head();
  void refuse_unread_tensors() const;

  const Checkpoint* checkpoint_;
  const Format* quantize_;
  Settings settings_;
  Network network_;
  std::string prefix_;
  std::set<std::string> read_;
};

inline Name operator+(const Name& name, const std::string& suffix) { return {name.gguf + suffix, name.hf + suffix}; }

}  // namespace bitmill
