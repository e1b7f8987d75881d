#include "text/reply/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "base/percent.h"
#include "base/strings.h"
#include "io/limits.h"
#include "text/exact_json.h"
#include "text/reply/literal.h"

namespace bitmill {

Tool make_tool(std::string name, const OrderedJson& parameters) {
  return {std::move(name), std::make_shared<const OrderedJson>(parameters)};
}

namespace reply {
namespace {

// References may form cycles, or a tree that doubles at every level.
constexpr int kMaxSteps = 4096;
constexpr int kMaxReferences = 32;

/// Null if absent.
const OrderedJson& field(const OrderedJson& schema, const std::string& name) {
  static const OrderedJson null;
  const auto found = schema.find(name);
  return found == schema.end() ? null : *found;
}

const OrderedJson* referred_by(const OrderedJson& schema, const OrderedJson& root) {
  const OrderedJson& reference = field(schema, "$ref");
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) return nullptr;
  try {
    return &root.at(OrderedJson::json_pointer(percent_decoded(reference.get_ref<const std::string&>().substr(1))));
  } catch (const OrderedJson::exception&) {
    return nullptr;
  }
}

/// A spelled number as the library's own, so that it can be compared.
OrderedJson rounded(const OrderedJson& number) {
  return OrderedJson::parse(spelling_of(number), nullptr, /*allow_exceptions=*/false);
}

/// Schemas that are made from Python or for Gemini have other names for the types.
bool is_of_type(const OrderedJson& value, const OrderedJson& type) {
  if (!type.is_string()) return true;
  const std::string name = lowercase(type.get_ref<const std::string&>());
  if (name == "string" || name == "str") return value.is_string();
  if (name == "boolean" || name == "bool") return value.is_boolean();
  if (name == "array" || name == "list" || name == "tuple") return value.is_array();
  if (name == "object" || name == "dict") return value.is_object();
  if (name == "number" || name == "float") return value.is_number() || value.is_binary();
  if (name != "integer" && name != "int") return name != "null" || value.is_null();
  return value.is_number_integer() || (value.is_binary() && spelling_of(value).find_first_of(".eE") == kNowhere);
}

class Check {
 public:
  Check(const OrderedJson& root, const OrderedJson& value)
      : root_(root), value_(value), number_(value.is_binary() ? rounded(value) : OrderedJson()) {}

  bool passes(const OrderedJson& schema, int depth = 0) {
    if (++steps_ > kMaxSteps || depth > kMaxReferences) return false;
    if (!schema.is_object()) return schema != false;
    if (value_.is_null() && field(schema, "nullable") == true) return true;
    if (!passes_keywords(schema)) return false;
    const auto passed = [&](const OrderedJson& part) { return passes(part, depth + 1); };
    if (const OrderedJson* referred = referred_by(schema, root_); referred != nullptr && !passed(*referred)) {
      return false;
    }
    for (const char* name : {"anyOf", "oneOf"}) {
      const OrderedJson& options = field(schema, name);
      if (!options.empty() && std::none_of(options.begin(), options.end(), passed)) return false;
    }
    const OrderedJson& parts = field(schema, "allOf");
    return std::all_of(parts.begin(), parts.end(), passed);
  }

 private:
  [[nodiscard]] bool passes_keywords(const OrderedJson& schema) const {
    const auto has_type = [&](const OrderedJson& type) { return is_of_type(value_, type); };
    const auto equals = [&](const OrderedJson& other) {
      return value_ == other || (number_.is_number() && number_ == other);
    };
    const OrderedJson& types = field(schema, "type");  // one or a list
    if (!types.empty() && std::none_of(types.begin(), types.end(), has_type)) return false;
    const OrderedJson& choices = field(schema, "enum");
    if (!choices.empty() && std::none_of(choices.begin(), choices.end(), equals)) return false;
    if (schema.contains("const") && !equals(schema["const"])) return false;
    const OrderedJson& number = value_.is_binary() ? number_ : value_;
    const OrderedJson& least = field(schema, "minimum");
    const OrderedJson& most = field(schema, "maximum");
    return !number.is_number() || !((least.is_number() && number < least) || (most.is_number() && number > most));
  }

  const OrderedJson& root_;
  const OrderedJson& value_;
  const OrderedJson number_;
  int steps_ = 0;
};

/// The other values that a scalar may have been meant as, the likeliest first.
std::vector<OrderedJson> other_readings(const OrderedJson& value) {
  std::vector<OrderedJson> readings;
  const auto add = [&](std::string_view text) {
    if (std::optional<OrderedJson> literal = parse_literal(text)) readings.push_back(*std::move(literal));
  };
  if (value.is_structured() || value.is_null()) return readings;
  const std::string whole_text = value.is_string() ? value.get<std::string>() : json_text(value);
  const std::string_view text = trimmed(whole_text);
  add(text);
  if (const std::string lower = lowercase(text.substr(0, 6)); lower == "true" || lower == "false") add(lower);
  const size_t point = text.find('.');
  if (point != kNowhere && text.find_first_not_of('0', point + 1) == kNowhere) add(text.substr(0, point));  // 5.0
  readings.emplace_back(text);
  if (text.empty()) readings.emplace_back(nullptr);
  return readings;
}

}  // namespace

Schema::Schema(const Tool* tool) {
  if (tool != nullptr && tool->parameters) *this = Schema(tool->parameters.get(), {tool->parameters.get()});
}

Schema::Schema(const OrderedJson* root, std::vector<const OrderedJson*> options)
    : root_(root), options_(std::move(options)) {
  std::unordered_set<const OrderedJson*> seen;
  const auto add = [&](const OrderedJson* part) {
    if (part != nullptr && parts_.size() < kMaxSteps && seen.insert(part).second) parts_.push_back(part);
  };
  std::ranges::for_each(options_, add);
  for (size_t next = 0; next < parts_.size();) {
    const OrderedJson& part = *parts_[next++];
    add(referred_by(part, *root_));
    for (const char* name : {"anyOf", "oneOf", "allOf"}) {
      for (const OrderedJson& option : field(part, name)) add(&option);
    }
  }
}

Schema Schema::member(const std::string& key) const {
  std::vector<const OrderedJson*> named;
  std::vector<const OrderedJson*> others;
  for (const OrderedJson* part : parts_) {
    if (const OrderedJson& own = field(field(*part, "properties"), key); !own.is_null()) named.push_back(&own);
    if (part->contains("patternProperties")) continue;  // which may apply in place of the next
    if (const OrderedJson& rest = field(*part, "additionalProperties"); rest.is_object()) others.push_back(&rest);
  }
  return {root_, std::move(named.empty() ? others : named)};
}

Schema Schema::item(size_t index) const {
  std::vector<const OrderedJson*> options;
  for (const OrderedJson* part : parts_) {
    const OrderedJson& items = field(*part, "items");
    const OrderedJson& first = items.is_array() ? items : field(*part, "prefixItems");
    if (first.is_array() && index < first.size()) {
      options.push_back(&first[index]);
    } else if (items.is_object()) {
      options.push_back(&items);
    }
  }
  return {root_, std::move(options)};
}

bool Schema::has_property(const std::string& key) const {
  return std::ranges::any_of(parts_, [&](const OrderedJson* part) { return field(*part, "properties").contains(key); });
}

bool Schema::has_properties() const {
  return std::ranges::any_of(parts_, [](const OrderedJson* part) { return !field(*part, "properties").empty(); });
}

bool Schema::allows(const OrderedJson& value) const {
  if (options_.empty()) return true;
  Check check(*root_, value);
  return std::ranges::any_of(options_, [&](const OrderedJson* option) { return check.passes(*option); });
}

/// Returns whether the value is allowed now.
bool Schema::retype(OrderedJson& value) const {
  if (allows(value)) return true;
  for (OrderedJson& reading : other_readings(value)) {
    if (!allows(reading)) continue;
    value = std::move(reading);
    return true;
  }
  return false;
}

OrderedJson Schema::read(std::string_view text) const {
  std::optional<OrderedJson> literal = parse_literal(text);
  if (literal && literal->is_string()) literal.reset();  // quotes around a string are part of it
  OrderedJson value(text);
  if (literal && allows(*literal)) {
    value = *std::move(literal);
  } else if (!retype(value) && literal) {
    // Nothing is allowed, as for a number out of range. The type alone decides, and the tool can say what is wrong.
    const auto names_text = [](const OrderedJson* part) { return field(*part, "type") == "string"; };
    const auto names_other = [&](const OrderedJson* part) {
      return field(*part, "type").is_string() && is_of_type(*literal, field(*part, "type"));
    };
    if (std::ranges::none_of(parts_, names_text) || std::ranges::any_of(parts_, names_other)) value = *literal;
  }
  if (value.is_structured()) conform(value);
  return value;
}

void Schema::conform(OrderedJson& value, int depth) const {
  if (options_.empty() || depth > limits::kJsonDepth) return;
  if (!value.is_structured()) retype(value);
  if (value.is_object()) {
    for (auto& [key, part] : value.get_ref<OrderedJson::object_t&>()) member(key).conform(part, depth + 1);
  } else if (value.is_array()) {
    for (size_t i = 0; i < value.size(); ++i) item(i).conform(value[i], depth + 1);
  }
}

}  // namespace reply
}  // namespace bitmill
