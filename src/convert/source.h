// A model on its way to the other kind of file: what its family in src/models read, and its row in the table here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/convert.h"
#include "models/network.h"

namespace bitmill::convert {

/// Families that convert alike.
enum class Kind { llama, qwen, qwen_hybrid, gemma3, gemma4, gpt2, bert };

struct Family {
  Kind kind;
  std::string_view gguf;
  std::vector<std::string_view> model_types;  // the first is what an MLX folder says
  std::string_view python_class;              // empty if mlx-lm does not have the family
  bool mlx_from_gguf = false;
};

class Source {
 public:
  /// Throws `unsupported`, by name, for a family that cannot make this journey.
  Source(const Checkpoint& opened, const Job& asked);

  /// By its GGUF name within a layer: in the first layer that has it, or in the given one. Null if absent.
  [[nodiscard]] const Inventory::Tensor* find(std::string_view name, std::optional<int64_t> layer = {}) const;
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  /// The first axis of that tensor, or 0.
  [[nodiscard]] int64_t length_of(std::string_view name) const;

  /// Of each layer's dense MLP; 0 if it has none.
  [[nodiscard]] std::vector<int64_t> mlp_widths() const;
  [[nodiscard]] int64_t experts() const { return length_of("ffn_up_exps.weight"); }
  [[nodiscard]] int64_t expert_width() const { return find("ffn_up_exps.weight")->shape[1]; }
  [[nodiscard]] int64_t experts_used() const;
  [[nodiscard]] double layer_norm_eps() const;
  /// "KEY 'VALUE'", if the config names another activation than the family's usual one.
  [[nodiscard]] std::optional<std::string> unusual_activation() const;
  /// Of the sliding or the global layers. Null if there are none.
  [[nodiscard]] const Inventory::Attention* attention(bool sliding) const;
  [[nodiscard]] const Inventory::Rotary* rotary(bool sliding) const;
  /// For each layer, whether it has a window or a recurrence instead of global attention.
  [[nodiscard]] std::vector<bool> local_layers() const;
  /// N, if every Nth layer is global and no other.
  [[nodiscard]] std::optional<int64_t> global_period() const;

  /// Whether the model's folder has a tokenizer's files, in any form.
  [[nodiscard]] bool has_tokenizer_files() const;

  /// Throws "PATH cannot be written as GGUF: REASON".
  [[noreturn]] void refuse(const std::string& reason) const;

  const Checkpoint& checkpoint;
  const Job& job;
  const Settings settings;
  const Family& family;
  const Network network;
  const Inventory& inventory = network.inventory;
};

/// What each frequency is divided by; 1e30 for a pair that does not turn.
std::vector<float> divisors_of(const Inventory::Rotary& rotary);

}  // namespace bitmill::convert
