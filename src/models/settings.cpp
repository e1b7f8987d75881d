// Typed, checked look-ups in either kind of metadata.
#include "models/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"

namespace bitmill {
namespace {

// Far above any real size, and small enough that a product of two cannot overflow.
constexpr int64_t kMaxCount = int64_t{1} << 30;
constexpr int64_t kCheckedAhead = 256;  // entries of a list; each is also checked when its layer reads it
constexpr std::string_view kRopeScaling = "rope_scaling.";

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

/// NaN for what is no number.
double number_of(const SettingValue& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return static_cast<double>(*whole);
  return std::holds_alternative<double>(value) ? std::get<double>(value) : NAN;
}

bool is_absent(const SettingValue& value) { return std::holds_alternative<std::monostate>(value); }

}  // namespace

std::string to_text(const SettingValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  return fmt::format("{}", number_of(value));
}

Settings::Settings(const Checkpoint& checkpoint) : checkpoint_(&checkpoint) {
  text_config_ = find_json("transformer_layer_config");  // of a draft in the format of `speculators`
  const Json* type = find_json("model_type");
  architecture_ = type != nullptr && type->is_string()
                      ? type->get<std::string>()
                      : std::string(checkpoint.metadata().string("general.architecture").value_or(""));
  if (architecture_.empty()) {
    fail(ErrorKind::bad_file, "{} is not a model: it has no {}", checkpoint.path().string(),
         is_gguf() ? "general.architecture" : "config.json with a model_type");
  }
  for (const char* key : {"text_config", "llm_config"}) {
    if (text_config_ == nullptr) text_config_ = find_json(key);
  }
  family_ = &find_family();
  if (find_json("rope_parameters.full_attention") != nullptr) rope_parameters_ += "full_attention.";
  rope_section_ = find_json("rope_scaling") != nullptr ? std::string(kRopeScaling) : rope_parameters_;
  for (const Setting& row : family_->settings) {
    const int64_t entries = row.choices.empty() ? 0 : locate(row.name()).entries.value_or(0);
    for (int64_t i = 0; i < std::min(entries, kCheckedAhead); ++i) static_cast<void>(value(row.name(), i));
  }
}

const Family& Settings::find_family() const {
  const Json* inner = text_config_ != nullptr ? descend(text_config_, "model_type") : nullptr;
  std::set<std::string> known;
  for (const Family& family : all_families()) {
    const Names names = is_gguf() ? family.gguf : family.model_types;
    const std::string marker = fmt::format("{}.{}", family.gguf, family.gguf_marker);
    if (const Json* flag = find_json(std::string(family.hf_marker));
        !is_gguf() && !family.hf_marker.empty() && (flag == nullptr || (*flag != true && !flag->is_object()))) {
      continue;
    }
    const bool is_wrapped = inner != nullptr && inner->is_string() && is_among(architecture_, family.wrapper);
    if (is_wrapped && is_among(inner->get<std::string>(), names)) return family;
    if (is_among(architecture_, names) &&
        (!is_gguf() || family.gguf_marker.empty() || checkpoint_->metadata().integer(marker).value_or(0) > 0)) {
      return family;
    }
    for (std::string& name : expand(names)) known.insert(std::move(name));
  }
  fail(ErrorKind::unsupported, "{}: the architecture '{}'{} is not supported; these are: {}",
       checkpoint_->path().string(), architecture_,
       inner != nullptr ? ", with the text model " + inner->dump() + "," : "",
       fmt::format("{}", fmt::join(known, ", ")));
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

Settings Settings::of_sliding_layers() const {
  Settings result = *this;
  result.rope_section_ = result.rope_parameters_ = "rope_parameters.sliding_attention.";
  result.sliding_ = true;
  return result;
}

const Json* Settings::find_json(const std::string& key) const {
  for (const Json* section : {layer_config_, text_config_, &checkpoint_->config()}) {
    if (const Json* found = section != nullptr ? descend(section, key) : nullptr) return found;
  }
  return nullptr;
}

Settings::Place Settings::locate(std::string_view name) const {
  const Setting& row = family_->setting(name);
  if (is_gguf()) {
    std::string key = family_->gguf_key(row);
    // llama.cpp's converter goes by the name in config.json, so it may take RMSNorm's epsilon for LayerNorm's.
    const std::string misfiled = fmt::format("{}.attention.layer_norm_epsilon", family_->gguf);
    if (row.hf == "layer_norm_epsilon" && checkpoint_->metadata().contains(misfiled)) key = misfiled;
    const GgufValue* found = checkpoint_->metadata().find(key);
    if (found == nullptr || row.gguf.empty() || (sliding_ && row.gguf.starts_with("rope.scaling."))) return {key};
    return {key, nullptr, found->count, found->is_array};
  }
  std::vector<std::string> keys = expand(row.hf);
  if ((row.flags & kAmongRope) != 0) keys = {rope_section_ + keys[0], keys[0], rope_parameters_ + keys[0]};
  for (std::string& key : keys) {
    if (key.starts_with(kRopeScaling)) key.replace(0, kRopeScaling.size(), rope_section_);
    if (const Json* found = find_json(key))
      return {key, found, found->is_array() ? std::ssize(*found) : 1, found->is_array()};
  }
  return {keys.empty() ? std::string(name) : keys[0]};
}

SettingValue Settings::value(std::string_view name, int64_t index) const {
  const Setting& row = family_->setting(name);
  const Place place = locate(name);
  if (!place.entries) return row.fallback;
  if (!place.is_list || (is_gguf() && place.entries == 1)) index = 0;
  if (index >= *place.entries) refuse(name, fmt::format("has {} entries, none for layer {}", *place.entries, index));
  SettingValue result;
  if (const GgufMetadata& metadata = checkpoint_->metadata(); !is_gguf()) {
    const Json& json = place.is_list ? (*place.json)[index] : *place.json;
    if (json.is_boolean()) result = json.get<bool>();
    if (json.is_number()) result = json.get<double>();
    if (json.is_string()) result = json.get<std::string>();
    if (is_absent(result)) refuse(name, "must be a number, a string, true or false");
  } else if (metadata.find(place.key)->type == GgufType::string) {
    result = std::string(*metadata.string(place.key));
  } else {
    result = metadata.reals(place.key)[index];
  }
  if (!row.choices.empty() && !is_among(to_text(result), row.choices)) {
    refuse(name,
           fmt::format("is '{}', which is not supported; it can be: {}", to_text(result),
                       fmt::join(expand(row.choices), ", ")),
           ErrorKind::unsupported);
  }
  return result;
}

int64_t Settings::count(std::string_view name, std::optional<int64_t> fallback) const {
  const SettingValue found = value(name, layer_);
  if (is_absent(found) && !fallback) refuse(name, "is missing");
  const double number = is_absent(found) ? static_cast<double>(*fallback) : number_of(found);
  if (number != std::floor(number)) refuse(name, "must be a whole number");
  if (number < 1 || number > kMaxCount) refuse(name, fmt::format("is {}, outside 1 to {}", number, kMaxCount));
  return static_cast<int64_t>(number);
}

double Settings::real(std::string_view name, std::optional<double> fallback) const {
  const SettingValue found = value(name, layer_);
  if (is_absent(found) && !fallback) refuse(name, "is missing");
  const double number = is_absent(found) ? *fallback : number_of(found);
  if (!std::isfinite(number) || number <= 0) refuse(name, "must be a positive number");
  return number;
}

int64_t Settings::count_or_zero(std::string_view name) const {
  const SettingValue found = value(name, layer_);
  return is_absent(found) || number_of(found) == 0 ? 0 : count(name);
}

double Settings::number_or_zero(std::string_view name) const {
  const SettingValue found = value(name, layer_);
  return is_absent(found) || number_of(found) == 0 ? 0 : real(name);
}

bool Settings::flag(std::string_view name) const {
  const SettingValue found = value(name, layer_);
  return std::holds_alternative<bool>(found) ? std::get<bool>(found) : count_or_zero(name) != 0;
}

std::string Settings::text(std::string_view name) const {
  const SettingValue found = value(name, layer_);
  return is_absent(found) ? "" : to_text(found);
}

std::vector<double> Settings::numbers(std::string_view name, std::optional<double> otherwise) const {
  const Place place = locate(name);
  if (place.json == nullptr) return checkpoint_->metadata().reals(place.key);
  std::vector<double> all;
  for (const Json& entry : *place.json) {
    if (!place.is_list || (!entry.is_number() && !otherwise)) refuse(name, "must be a list of numbers");
    all.push_back(entry.is_number() ? entry.get<double>() : *otherwise);
  }
  return all;
}

void Settings::require(std::string_view name) const {
  if (!has(name)) refuse(name, "is missing");
}

void Settings::support(std::string_view name, bool holds, const std::string& values) const {
  if (!holds) refuse(name, fmt::format("is {}; only {} are supported", count(name), values), ErrorKind::unsupported);
}

void Settings::refuse(std::string_view name, const std::string& problem, ErrorKind kind) const {
  const auto file = is_gguf() ? checkpoint_->path() : checkpoint_->folder() / "config.json";
  fail(kind, "{}: {} {}", file.string(), locate(name).key, problem);
}

}  // namespace bitmill
