// A model on its way to the other kind of file: what its family read, and the job.
#pragma once

#include <string>
#include <vector>

#include "convert/convert.h"
#include "models/builder.h"

namespace bitmill::convert {

class Source {
 public:
  /// Throws `unsupported`, with the cause, for a model that cannot make this journey.
  Source(const Checkpoint& opened, const Job& asked);

  /// What the family stated: one value for all layers or, where the output allows, a list. Absent if it stated nothing.
  [[nodiscard]] std::optional<SettingValue> stated(const Setting& row) const;
  /// Whether the model's folder has a tokenizer's files, in any form.
  [[nodiscard]] bool has_tokenizer_files() const;
  /// Throws "PATH cannot be written as GGUF: REASON".
  [[noreturn]] void refuse(const std::string& reason) const;

  const Checkpoint& checkpoint;
  const Job& job;
  const Flavor target;
  Builder model;
  const Settings& settings = model.settings();
  const Family& family = settings.family();
  const Network& network = model.network();
  Inventory& inventory = model.inventory();
};

/// "KEY 'VALUE'", with the key of config.json.
std::string setting_text(const Setting& row, const SettingValue& value);
/// What each frequency is divided by; 1e30 for a pair that does not turn.
std::vector<float> divisors_of(const Inventory::Rotary& rotary);

}  // namespace bitmill::convert
