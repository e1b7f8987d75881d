// A model's hyperparameters, read the same way from GGUF metadata and from config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "bitmill/error.h"
#include "io/checkpoint.h"

namespace bitmill {

/// What the two kinds of checkpoint call one setting or tensor. Empty where that kind has none.
struct Name {
  std::string gguf;  // a setting's key comes after "ARCHITECTURE."
  std::string hf;    // dots in a setting's key lead into objects
};

/// A key that is absent or null reads as nothing; one of the wrong type or out of range is a `bad_file` error.
/// In config.json, the layer's entry in `per_layer_config` comes first, then `text_config`, then the top level.
class Settings {
 public:
  explicit Settings(const Checkpoint& checkpoint);

  [[nodiscard]] bool is_gguf() const { return checkpoint_->kind() == CheckpointKind::gguf; }
  /// `general.architecture` or `model_type`.
  [[nodiscard]] const std::string& architecture() const { return architecture_; }
  /// The same settings, where a key that holds one value for each layer gives this layer's.
  [[nodiscard]] Settings of_layer(int64_t layer) const;

  [[nodiscard]] bool has(const Name& key) const;
  [[nodiscard]] bool is_list(const Name& key) const;
  [[nodiscard]] std::optional<int64_t> integer(const Name& key) const;
  /// A positive integer, which must be there unless it has a fallback.
  [[nodiscard]] int64_t count(const Name& key, std::optional<int64_t> fallback = {}) const;
  [[nodiscard]] int64_t count_or_zero(const Name& key, int64_t fallback = 0) const;
  /// A positive, finite number.
  [[nodiscard]] std::optional<double> real(const Name& key) const;
  [[nodiscard]] std::optional<bool> boolean(const Name& key) const;
  [[nodiscard]] std::optional<std::string> string(const Name& key) const;
  /// Whether a config.json list of layer numbers holds this layer.
  [[nodiscard]] bool lists_layer(const std::string& key) const;

  /// Throws "FILE: KEY PROBLEM".
  [[noreturn]] void refuse(const Name& key, const std::string& problem, ErrorKind kind = ErrorKind::bad_file) const;

 private:
  [[nodiscard]] std::string full_key(const Name& key) const;
  [[nodiscard]] const Json* find_json(const std::string& key) const;
  [[nodiscard]] const Json* find_value(const Name& key) const;
  [[nodiscard]] size_t layer_index(const Name& key, size_t entries) const;

  const Checkpoint* checkpoint_;
  std::string architecture_;
  const Json* text_config_ = nullptr;
  const Json* layer_config_ = nullptr;
  int64_t layer_ = 0;
};

}  // namespace bitmill
