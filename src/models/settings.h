// A model's hyperparameters, read through its family's table from GGUF metadata or from config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bitmill/error.h"
#include "io/checkpoint.h"
#include "models/family.h"

namespace bitmill {

/// A key that is absent or null reads as the table's fallback; one of the wrong type or out of range is a `bad_file`
/// error. In config.json, the layer's entry in `per_layer_config` comes first, then the text model's, then the top
/// level.
class Settings {
 public:
  /// Finds the family, and refuses any setting that is not among its choices. Looks at no tensor.
  explicit Settings(const Checkpoint& checkpoint);

  [[nodiscard]] const Family& family() const { return *family_; }
  [[nodiscard]] bool is_gguf() const { return checkpoint_->kind() == CheckpointKind::gguf; }
  /// `general.architecture` or `model_type`.
  [[nodiscard]] const std::string& architecture() const { return architecture_; }
  /// The same settings, where a key that holds one value for each layer gives this layer's.
  [[nodiscard]] Settings of_layer(int64_t layer) const;
  /// The same, with the RoPE settings of sliding layers, which GGUF never scales.
  [[nodiscard]] Settings of_sliding_layers() const;
  /// Where config.json has the settings of RoPE's scaling, with a dot at the end.
  [[nodiscard]] const std::string& rope_section() const { return rope_section_; }

  /// Whether the checkpoint itself has it.
  [[nodiscard]] bool has(std::string_view name) const { return locate(name).entries.has_value(); }
  [[nodiscard]] bool is_list(std::string_view name) const { return locate(name).is_list; }
  /// Of a list; 0 for anything else.
  [[nodiscard]] int64_t length(std::string_view name) const { return is_list(name) ? *locate(name).entries : 0; }
  /// Not positive or absent: an error, unless the table or the caller has a fallback.
  [[nodiscard]] int64_t count(std::string_view name, std::optional<int64_t> fallback = {}) const;
  [[nodiscard]] double real(std::string_view name, std::optional<double> fallback = {}) const;
  /// These read as 0, false or empty if absent.
  [[nodiscard]] int64_t count_or_zero(std::string_view name) const;
  [[nodiscard]] double number_or_zero(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] std::string text(std::string_view name) const;
  /// `otherwise` stands for each entry that is no number.
  [[nodiscard]] std::vector<double> numbers(std::string_view name, std::optional<double> otherwise = {}) const;

  /// Refuses a checkpoint that does not have it.
  void require(std::string_view name) const;
  /// Unless that `holds`, refuses a count: "is N; only VALUES are supported".
  void support(std::string_view name, bool holds, const std::string& values) const;
  /// Throws "FILE: KEY PROBLEM".
  [[noreturn]] void refuse(std::string_view name, const std::string& problem,
                           ErrorKind kind = ErrorKind::bad_file) const;

 private:
  struct Place {
    std::string key;  // where it is, or where it should be
    const Json* json = nullptr;
    std::optional<int64_t> entries;  // empty if absent
    bool is_list = false;
  };

  [[nodiscard]] const Family& find_family() const;
  [[nodiscard]] const Json* find_json(const std::string& key) const;
  [[nodiscard]] Place locate(std::string_view name) const;
  /// Of a list, the entry with that index.
  [[nodiscard]] SettingValue value(std::string_view name, int64_t index) const;

  const Checkpoint* checkpoint_;
  std::string architecture_;
  const Family* family_ = nullptr;
  const Json* text_config_ = nullptr;
  const Json* layer_config_ = nullptr;
  std::string rope_parameters_ = "rope_parameters.";
  std::string rope_section_;
  int64_t layer_ = 0;
  bool sliding_ = false;
};

/// A single value as messages show it; text is not quoted.
std::string to_text(const SettingValue& value);

}  // namespace bitmill
