#include "session/field.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "base/strings.h"
#include "text/exact_json.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

/// Some languages write 16 as 16.0.
bool is_integer_within(const OrderedJson& value, int64_t low, int64_t high) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::floor(number) && number >= static_cast<double>(low) && number <= static_cast<double>(high);
}

std::string member_name(const std::string& object, std::string_view key) {
  return object.empty() ? printable(key) : fmt::format("{}.{}", object, printable(key));
}

std::shared_ptr<const OrderedJson> parse_request(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  require_utf8(text, "the request's JSON");
  if (!trimmed(text).starts_with('{')) fail(ErrorKind::invalid_argument, "the request must be a JSON object");
  try {
    auto root = std::make_shared<OrderedJson>(parse_exact_json(text, "the request"));
    // The reader of files takes these for null, and so for the default.
    const auto has = [&](std::string_view word) { return text.find(word) != std::string_view::npos; };
    if ((!has("NaN") && !has("Infinity")) || OrderedJson::accept(text)) return root;
  } catch (const Error& error) {
    throw Error(ErrorKind::invalid_argument, error.what());  // it is an argument, not a file
  }
  fail(ErrorKind::invalid_argument, "the request is not valid JSON, which has no NaN or Infinity");
}

}  // namespace

JsonField::JsonField(const OrderedJson* value, std::string name)
    : value_(value != nullptr && !value->is_null() ? value : nullptr), name_(std::move(name)) {}

bool JsonField::is_text() const { return *this && value_->is_string(); }
bool JsonField::is_list() const { return *this && value_->is_array(); }
bool JsonField::is_object() const { return *this && value_->is_object(); }
bool JsonField::starts_with_number() const { return is_list() && !value_->empty() && value_->front().is_number(); }
bool JsonField::is_empty() const { return !*this || (is_text() ? text().empty() : value_->empty()); }

const std::string& JsonField::text() const {
  require(is_text(), "a string");
  return value_->get_ref<const std::string&>();
}

bool JsonField::boolean(bool fallback) const {
  if (!*this) return fallback;
  require(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

std::optional<int64_t> JsonField::integer(int64_t low, int64_t high) const {
  if (!*this) return std::nullopt;
  require(is_integer_within(*value_, low, high), fmt::format("an integer from {} to {}", low, high));
  return value_->get<int64_t>();
}

std::optional<uint64_t> JsonField::bits() const {
  if (!*this) return std::nullopt;
  constexpr int64_t kExactInDouble = int64_t{1} << 53;
  if (is_integer_within(*value_, -kExactInDouble, kExactInDouble)) return value_->get<int64_t>();
  require(value_->is_number_integer(), "an integer of 64 bits");
  return value_->get<uint64_t>();
}

std::optional<float> JsonField::number(double low, double high) const {
  if (!*this) return std::nullopt;
  require(value_->is_number() && value_->get<double>() >= low && value_->get<double>() <= high,
          fmt::format("a number from {} to {}", low, high));
  return value_->get<float>();
}

std::vector<int32_t> JsonField::token_ids(int32_t vocab) const {
  const auto is_id = [&](const OrderedJson& item) { return is_integer_within(item, 0, vocab - 1); };
  require(is_list() && std::all_of(value_->begin(), value_->end(), is_id),
          fmt::format("a list of token ids from 0 to {}", vocab - 1));
  std::vector<int32_t> ids;
  for (const OrderedJson& item : *value_) ids.push_back(item.get<int32_t>());
  return ids;
}

std::vector<JsonField> JsonField::items(size_t most) const {
  std::vector<JsonField> fields;
  if (!*this) return fields;
  require(is_list() && value_->size() <= most, fmt::format("a list of at most {} items", most));
  for (const OrderedJson& item : *value_) fields.emplace_back(&item, fmt::format("{}[{}]", name_, fields.size()));
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  std::vector<std::pair<std::string, JsonField>> fields;
  if (!*this) return fields;
  require(is_object(), "an object");
  for (const auto& [key, value] : value_->get_ref<const OrderedJson::object_t&>()) {
    fields.emplace_back(key, JsonField(&value, member_name(name_, key)));
  }
  return fields;
}

JsonField JsonField::operator[](std::string_view key) const {
  if (*this) require(is_object(), "an object");
  const bool present = *this && value_->contains(key);
  return {present ? &*value_->find(key) : nullptr, member_name(name_, key)};
}

std::string JsonField::json() const { return *this ? json_text(*value_) : "null"; }

std::string JsonField::object_json() const {
  if (!*this) return {};
  require(is_object(), "an object");
  return json();
}

void JsonField::refuse(std::string_view why, std::string code) const {
  throw FieldError(fmt::format("`{}` {}", name_, why), name_, std::move(code));
}

void JsonField::allow_only(std::initializer_list<std::string_view> values, std::string_view reason) const {
  if (!*this || std::ranges::count(values, json()) > 0) return;
  std::string allowed;
  for (const std::string_view value : values) allowed += fmt::format("{} {}", allowed.empty() ? "" : " or", value);
  refuse(fmt::format("can only be{}: {}", allowed, reason), "unsupported_value");
}

void JsonField::allow_keys(const std::vector<std::string_view>& keys) const {
  for (const auto& [key, field] : members()) {
    if (field && std::ranges::count(keys, key) == 0) field.refuse("is not supported", "unsupported_parameter");
  }
}

void JsonField::require(bool holds, std::string_view what) const {
  if (!holds) refuse(fmt::format("{}must be {}", *this ? "" : "is missing, and ", what));
}

JsonField JsonFields::operator[](std::string_view key) {
  read_.push_back(key);
  return object_[key];
}

RequestBody::RequestBody(std::string_view text) : RequestBody(parse_request(text)) {}

RequestBody::RequestBody(std::shared_ptr<const OrderedJson> root)
    : JsonFields(JsonField(root.get(), "")), root_(std::move(root)) {}

}  // namespace bitmill
