#include "convert/source.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "models/mtp_head.h"

namespace bitmill::convert {
namespace {

/// A layer's unknown tensor is an error. Outside the layers lie vision towers and heads for other tasks.
void note_unused_tensors(const Source& source) {
  std::set<const std::byte*> used;
  for (const Inventory::Tensor& tensor : source.inventory.tensors) {
    for (const Matrix& part : tensor.parts) used.insert(part.streams[0]);
  }
  std::vector<std::string_view> unused;
  for (const StoredTensor& tensor : source.checkpoint.tensors()) {
    const bool is_weight = tensor.name.ends_with(".weight") && !tensor.name.ends_with("lm_head.weight");
    const auto part = used.lower_bound(tensor.matrix.streams[0]);  // which may start at a later row
    if (is_weight && (part == used.end() || *part - tensor.matrix.streams[0] >= tensor.bytes))
      unused.push_back(tensor.name);
  }
  if (unused.empty()) return;
  source.job.note(fmt::format("left out what the text model does not use: {}{}", unused[0],
                              unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : ""));
}

/// GGUF holds it as one more layer.
void add_draft_head(Source& source) {
  const std::vector<Inventory::Tensor> head = mtp_head_tensors(source.checkpoint);
  if (head.empty()) return;
  source.inventory.tensors.insert(source.inventory.tensors.end(), head.begin(), head.end());
  source.model.state("block_count", source.model.layers() + 1);
  source.model.state("nextn_predict_layers", int64_t{1});
  for (auto& [name, values] : source.inventory.settings) {
    if (auto* is_local = std::get_if<std::vector<bool>>(&values.begin()->second)) is_local->push_back(false);
  }
}

}  // namespace

Source::Source(const Checkpoint& opened, const Job& asked)
    : checkpoint(opened),
      job(asked),
      target(asked.target.mix != nullptr ? kGguf : kMlx),
      model(opened, {.context = kLongestContext}) {
  if (inventory.obstacles.contains(target)) refuse(inventory.obstacles[target]);
  if (network.caches.empty()) refuse("it has no attention layer");
  if (target == kGguf) add_draft_head(*this);
  note_unused_tensors(*this);
}

std::optional<SettingValue> Source::stated(const Setting& row) const {
  if (!inventory.settings.contains(row.name())) return {};
  const std::map<int64_t, SettingValue>& values = inventory.settings[row.name()];
  const SettingValue& first = values.begin()->second;
  if (std::ranges::all_of(values, [&](const auto& entry) { return entry.second == first; })) return first;
  std::vector<int32_t> list;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (target != kGguf || (row.flags & kByLayer) == 0 || !values.contains(layer)) {
      refuse(fmt::format("its layers differ in {}", row.hf.empty() ? row.gguf : row.hf));
    }
    list.push_back(static_cast<int32_t>(std::get<int64_t>(values.at(layer))));
  }
  return list;
}

bool Source::has_tokenizer_files() const {
  const auto names = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"};
  std::error_code ignored;
  return std::ranges::any_of(names, [&](const char* name) { return exists(checkpoint.folder() / name, ignored); });
}

void Source::refuse(const std::string& reason) const {
  fail(ErrorKind::unsupported, "{} cannot be written as {}: {}", checkpoint.path().string(),
       target == kGguf ? "GGUF" : "MLX", reason);
}

std::string setting_text(const Setting& row, const SettingValue& value) {
  const bool is_list = std::holds_alternative<std::vector<double>>(value);
  return expand(row.hf)[0] + (is_list ? "" : fmt::format(" '{}'", to_text(value)));
}

std::vector<float> divisors_of(const Inventory::Rotary& rotary) {
  std::vector<float> divisors;
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  for (const double frequency : rotary.frequencies) {
    const double plain = std::pow(rotary.base, -static_cast<double>(divisors.size()) / pairs);
    divisors.push_back(static_cast<float>(frequency > 0 ? std::min(plain / frequency, 1e30) : 1e30));
  }
  return divisors;
}

}  // namespace bitmill::convert
