// Typed, checked look-ups in either kind of metadata.
#include "models/settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bitmill {
namespace {

// Far above any real size, and small enough that a product of two cannot overflow.
constexpr int64_t kMaxCount = int64_t{1} << 30;

const Json* descend(const Json* node, const std::string& key) {
  for (size_t first = 0; first <= key.size();) {
    const size_t dot = std::min(key.find('.', first), key.size());
    const auto child = node->find(key.substr(first, dot - first));
    if (child == node->end() || child->is_null()) return nullptr;
    node = &*child;
    first = dot + 1;
  }
  return node;
}

}  // namespace

Settings::Settings(const Checkpoint& checkpoint) : checkpoint_(&checkpoint) {
  architecture_ = is_gguf() ? std::string(checkpoint.metadata().string("general.architecture").value_or(""))
                            : string({"", "model_type"}).value_or("");
  if (architecture_.empty()) {
    fail(ErrorKind::bad_file, "{} is not a model: it has no {}", checkpoint.path().string(),
         is_gguf() ? "general.architecture" : "config.json with a model_type");
  }
  text_config_ = find_json("text_config");
}

Settings Settings::of_layer(int64_t layer) const {
  Settings result = *this;
  result.layer_ = layer;
  result.layer_config_ = nullptr;
  for (int digits = 1; digits <= 3 && result.layer_config_ == nullptr; ++digits) {  // keys are padded with zeros
    result.layer_config_ = find_json(fmt::format("per_layer_config.{:0{}}", layer, digits));
  }
  return result;
}

bool Settings::has(const Name& key) const {
  return is_gguf() ? checkpoint_->metadata().contains(full_key(key)) : find_json(key.hf) != nullptr;
}

bool Settings::is_list(const Name& key) const {
  return has(key) &&
         (is_gguf() ? checkpoint_->metadata().find(full_key(key))->is_array : find_json(key.hf)->is_array());
}

std::optional<int64_t> Settings::integer(const Name& key) const {
  if (!has(key)) return {};
  if (is_gguf()) {
    const std::vector<int64_t> values = checkpoint_->metadata().integers(full_key(key));
    return values[values.size() == 1 ? 0 : layer_index(key, values.size())];
  }
  const Json& value = *find_value(key);
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || std::abs(number) > 0x1p53) refuse(key, "must be a whole number");
  return static_cast<int64_t>(number);
}

int64_t Settings::count(const Name& key, std::optional<int64_t> fallback) const {
  const std::optional<int64_t> value = has(key) ? integer(key) : fallback;
  if (!value) refuse(key, "is missing");
  if (*value < 1 || *value > kMaxCount) refuse(key, fmt::format("is {}, outside 1 to {}", *value, kMaxCount));
  return *value;
}

int64_t Settings::count_or_zero(const Name& key, int64_t fallback) const {
  return integer(key).value_or(fallback) == 0 ? 0 : count(key, fallback);
}

std::optional<double> Settings::real(const Name& key) const {
  if (!has(key)) return {};
  double number = NAN;
  if (is_gguf()) {
    number = checkpoint_->metadata().real(full_key(key)).value_or(NAN);
  } else if (const Json& value = *find_value(key); value.is_number()) {
    number = value.get<double>();
  }
  if (!std::isfinite(number) || number <= 0) refuse(key, "must be a positive number");
  return number;
}

std::optional<bool> Settings::boolean(const Name& key) const {
  if (!has(key)) return {};
  if (!is_gguf() && find_value(key)->is_boolean()) return find_value(key)->get<bool>();
  return integer(key) != 0;
}

std::optional<std::string> Settings::string(const Name& key) const {
  if (!has(key)) return {};
  if (is_gguf()) return std::string(checkpoint_->metadata().string(full_key(key)).value_or(""));
  if (!find_value(key)->is_string()) refuse(key, "must be a string");
  return find_value(key)->get<std::string>();
}

bool Settings::lists_layer(const std::string& key) const {
  const Json* list = find_json(key);
  if (list == nullptr) return false;
  if (!list->is_array()) refuse({"", key}, "must be a list");
  return std::any_of(list->begin(), list->end(), [&](const Json& entry) { return entry == layer_; });
}

void Settings::refuse(const Name& key, const std::string& problem, ErrorKind kind) const {
  const auto file = is_gguf() ? checkpoint_->path() : checkpoint_->folder() / "config.json";
  fail(kind, "{}: {} {}", file.string(), full_key(key), problem);
}

std::string Settings::full_key(const Name& key) const { return is_gguf() ? architecture_ + "." + key.gguf : key.hf; }

const Json* Settings::find_json(const std::string& key) const {
  for (const Json* section : {layer_config_, text_config_, &checkpoint_->config()}) {
    if (const Json* value = section != nullptr ? descend(section, key) : nullptr) return value;
  }
  return nullptr;
}

const Json* Settings::find_value(const Name& key) const {
  const Json* value = find_json(key.hf);
  return value != nullptr && value->is_array() ? &(*value)[layer_index(key, value->size())] : value;
}

size_t Settings::layer_index(const Name& key, size_t entries) const {
  const auto index = static_cast<size_t>(layer_);
  if (index >= entries) refuse(key, fmt::format("has {} entries, none for layer {}", entries, layer_));
  return index;
}

}  // namespace bitmill
