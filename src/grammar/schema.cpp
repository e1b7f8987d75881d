#include "grammar/schema.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <span>

#include "base/error.h"
#include "base/percent.h"
#include "grammar/rules.h"
#include "text/exact_json.h"
#include "text/unicode.h"

namespace bitmill::grammar {
namespace {

constexpr int64_t kEffortPerSize = 10;
constexpr int kProofDepth = 4;
constexpr double kMaxCount = 1 << 30;  // no answer is this long

struct TypeRow {
  const char* name;
  unsigned types;
  std::array<const char*, 7> keywords;  // those that speak of it
};
constexpr std::array<TypeRow, 7> kTypes{
    {{"null", kNull, {}},
     {"boolean", kBoolean, {}},
     {"integer", kInteger, {}},
     {"number", kInteger | kFraction, {"multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}},
     {"string", kString, {"pattern", "minLength", "maxLength"}},
     {"array", kArray, {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"}},
     {"object",
      kObject,
      {"properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
       "maxProperties"}}}};

constexpr std::array kUnenforceable = {"if",           "contains",         "dependentRequired",     "dependentSchemas",
                                       "dependencies", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef",
                                       "$recursiveRef"};

void require_form(bool holds, std::string_view keyword, std::string_view form) {
  if (!holds) fail(ErrorKind::invalid_argument, "the schema's `{}` must be {}", keyword, form);
}

const OrderedJson& referred_by(const OrderedJson& reference, const OrderedJson& root) {
  try {
    const auto& target = reference.get_ref<const std::string&>();
    if (target.starts_with('#')) return root.at(OrderedJson::json_pointer(percent_decoded(target.substr(1))));
  } catch (const OrderedJson::exception&) {
    refuse_keyword("$ref", fmt::format("{} is not in the schema", json_text(reference)));
  }
  refuse_keyword("$ref", "it must point into the schema itself");
}

long double number_in(const OrderedJson& value, std::string_view keyword) {
  if (value.is_number_unsigned()) return static_cast<long double>(value.get<uint64_t>());
  if (value.is_number_integer()) return static_cast<long double>(value.get<int64_t>());
  if (value.is_binary()) return std::strtold(json_text(value).c_str(), nullptr);
  require_form(value.is_number(), keyword, "a number");
  return value.get<double>();
}

unsigned type_of(const OrderedJson& value) {
  if (value.is_number_float()) return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_number() || value.is_binary()) return kInteger;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_null() ? kNull : kBoolean;
}

}  // namespace

void refuse_keyword(std::string_view keyword, std::string_view reason) {
  fail(ErrorKind::invalid_argument, "the schema's `{}` cannot be enforced{}{}", keyword, reason.empty() ? "" : ": ",
       reason);
}

Schema::Schema(Document& document, const Parts& parts) : document_(&document) {
  std::set<const OrderedJson*> seen;
  const auto add = [&](const OrderedJson& part) {
    if (!part.is_object() && !part.is_boolean()) {
      fail(ErrorKind::invalid_argument, "a schema must be an object, but one is a JSON {}", part.type_name());
    }
    spend(1 + part.size());
    if (seen.insert(&part).second) parts_.push_back(&part);
  };
  for (const OrderedJson* part : parts) add(*part);
  for (size_t next = 0; next < parts_.size();) {
    const OrderedJson& part = *parts_[next++];
    for (const char* keyword : kUnenforceable) {
      if (part.contains(keyword)) refuse_keyword(keyword);
    }
    if (part.contains("not") && !(part["not"].is_object() && part["not"].empty())) refuse_keyword("not");
    if (part.contains("$ref")) add(referred_by(part["$ref"], *document.root));
    for (const char* keyword : {"allOf", "anyOf", "oneOf", "enum"}) {
      require_form(!part.contains(keyword) || (part[keyword].is_array() && !part[keyword].empty()), keyword,
                   "a list that is not empty");
    }
    for (const char* keyword : {"properties", "patternProperties"}) {
      require_form(!part.contains(keyword) || part[keyword].is_object(), keyword, "an object");
    }
    if (part.contains("allOf")) std::for_each(part["allOf"].begin(), part["allOf"].end(), add);
  }
}

void Schema::spend(size_t effort) const {
  check_size((document_->effort += static_cast<int64_t>(effort)) / kEffortPerSize);
}

Schema Schema::with(const OrderedJson& part) const {
  Parts parts = parts_;
  parts.push_back(&part);
  return {*document_, parts};
}

Schema::Parts Schema::all(const char* keyword) const {
  Parts values;
  for (const OrderedJson* part : parts_) {
    if (const auto value = part->find(keyword); value != part->end()) values.push_back(&*value);
  }
  return values;
}

/// A choice has been decided once one of its branches is among the parts.
const OrderedJson* Schema::open_choice(const char* keyword) const {
  for (const OrderedJson* choice : all(keyword)) {
    spend(parts_.size());
    const auto is_branch = [&](const OrderedJson* part) {
      return std::less_equal()(&choice->front(), part) && std::less_equal()(part, &choice->back());
    };
    if (std::ranges::none_of(parts_, is_branch)) return choice;
  }
  return nullptr;
}

std::vector<Schema> Schema::branches() const {
  const OrderedJson* inclusive = open_choice("anyOf");
  const OrderedJson* choice = inclusive != nullptr ? inclusive : open_choice("oneOf");
  std::vector<Schema> options;
  if (choice == nullptr) return options;
  for (const OrderedJson& branch : *choice) options.push_back(with(branch));
  if (inclusive != nullptr) return options;
  for (const Schema& option : options) {
    for (const Schema& other : options) {
      if (&option == &other || option.never_meets(other, 0)) continue;
      refuse_keyword("oneOf", "a value might match two of its branches; use `anyOf`");
    }
  }
  return options;
}

/// Whether it is certain that nothing written for this schema is valid under the other.
bool Schema::never_meets(const Schema& other, int depth) const {
  spend(parts_.size() + other.parts_.size());
  const bool decided = open_choice("anyOf") == nullptr && open_choice("oneOf") == nullptr;
  const unsigned common = (decided ? types() : allowed_types()) & other.allowed_types();
  if (common == 0) return true;
  if (const std::optional<Parts> values = constants()) {
    return std::ranges::all_of(*values, [&](const OrderedJson* value) { return other.rejects(*value, nullptr); });
  }
  if (common != kObject || depth == kProofDepth) return false;
  const auto differs = [&](const std::string& name) {
    return property(name).never_meets(other.property(name), depth + 1);
  };
  const std::vector<std::string> names = property_names();
  const auto lacks = [&](const std::string& name) {
    spend(names.size());
    return std::ranges::count(names, name) == 0;
  };
  return std::ranges::any_of(required(), differs) ||
         (decided && !is_map() && std::ranges::any_of(other.required(), lacks));
}

unsigned Schema::allowed_types() const {
  const bool never = has("not") || std::ranges::any_of(parts_, [](const OrderedJson* part) { return *part == false; });
  unsigned allowed = never ? 0 : kAnyType;
  for (const OrderedJson* names : all("type")) {
    unsigned listed = 0;
    spend(names->size());
    for (const OrderedJson& name : *names) {  // one or a list
      const auto* const row = std::ranges::find_if(kTypes, [&](const TypeRow& type) { return name == type.name; });
      require_form(row != kTypes.end(), "type", "null, boolean, integer, number, string, array or object");
      listed |= row->types;
    }
    allowed &= listed;
  }
  return allowed;
}

unsigned Schema::types() const {
  if (has("type")) return allowed_types();
  unsigned spoken = 0;
  for (const TypeRow& row : kTypes) {
    if (std::ranges::any_of(row.keywords, [&](const char* keyword) { return keyword != nullptr && has(keyword); })) {
      spoken |= row.types;
    }
  }
  return allowed_types() & (spoken != 0 && !has("enum") && !has("const") ? spoken : unsigned{kAnyType});
}

/// By all but the keywords that `constants` refuses. `source` is a list that is known to hold the value.
bool Schema::rejects(const OrderedJson& value, const OrderedJson* source) const {
  spend(parts_.size());
  const unsigned type = type_of(value);
  if ((type & allowed_types()) == 0) return true;
  for (const OrderedJson* constant : all("const")) {
    if (*constant != value) return true;
  }
  for (const OrderedJson* list : all("enum")) {
    if (list == source) continue;
    spend(list->size());
    if (std::find(list->begin(), list->end(), value) == list->end()) return true;
  }
  if (type == kString) {
    const auto length = static_cast<int64_t>(unicode::count_characters(value.get_ref<const std::string&>()));
    return length < least("minLength") || (most("maxLength") >= 0 && length > most("maxLength"));
  }
  const auto admits = [&](const Bound& bound) { return bound.admits(number_in(value, "enum")); };
  return (type & (kInteger | kFraction)) != 0 && !std::ranges::all_of(bounds(), admits);
}

std::optional<Schema::Parts> Schema::constants() const {
  Parts values = all("const");
  const Parts lists = all("enum");
  if (values.empty() && lists.empty()) return std::nullopt;
  const OrderedJson* source = values.empty() ? lists[0] : nullptr;
  if (source != nullptr) {
    for (const OrderedJson& value : *source) values.push_back(&value);
  }
  std::erase_if(values, [&](const OrderedJson* value) { return rejects(*value, source); });

  unsigned present = 0;
  for (const OrderedJson* value : values) present |= type_of(*value);
  for (const TypeRow& row : kTypes) {
    // Of a number's or a string's keywords, only the first has not been checked.
    for (const char* keyword : std::span(row.keywords).first(row.types >= kArray ? row.keywords.size() : 1)) {
      if ((present & row.types) != 0 && keyword != nullptr && has(keyword))
        refuse_keyword(keyword, "it stands beside `enum` or `const`");
    }
  }
  return values;
}

std::vector<Bound> Schema::bounds() const {
  std::vector<Bound> found;
  for (const OrderedJson* part : parts_) {
    for (const bool upper : {false, true}) {
      const char* inclusive = upper ? "maximum" : "minimum";
      const char* exclusive = upper ? "exclusiveMaximum" : "exclusiveMinimum";
      const bool is_flag = part->contains(exclusive) && (*part)[exclusive].is_boolean();  // as in draft 4
      if (part->contains(inclusive)) {
        found.push_back({number_in((*part)[inclusive], inclusive), upper, is_flag && (*part)[exclusive] == true});
      }
      if (part->contains(exclusive) && !is_flag)
        found.push_back({number_in((*part)[exclusive], exclusive), upper, true});
    }
  }
  return found;
}

int64_t Schema::least(const char* keyword) const {
  long double count = 0;
  for (const OrderedJson* value : all(keyword)) count = std::max(count, std::ceil(number_in(*value, keyword)));
  if (count > kMaxCount) refuse_keyword(keyword, "it is too large");
  return static_cast<int64_t>(count);
}

int64_t Schema::most(const char* keyword) const {
  long double count = kMaxCount;
  for (const OrderedJson* value : all(keyword)) count = std::min(count, number_in(*value, keyword));
  require_form(count >= 0, keyword, "0 or more");
  return count == kMaxCount ? -1 : static_cast<int64_t>(count);
}

size_t Schema::leading_items() const {
  size_t count = 0;
  for (const char* keyword : {"prefixItems", "items"}) {
    for (const OrderedJson* list : all(keyword)) count = std::max(count, list->is_array() ? list->size() : 0);
  }
  return count;
}

Schema Schema::item(size_t index) const {
  Parts parts;
  for (const OrderedJson* part : parts_) {
    const bool older = part->contains("items") && (*part)["items"].is_array();  // the names of draft 7
    const auto leading = part->find(older ? "items" : "prefixItems");
    const auto rest = part->find(older ? "additionalItems" : "items");
    if (leading != part->end() && leading->is_array() && index < leading->size()) {
      parts.push_back(&(*leading)[index]);
    } else if (rest != part->end()) {
      parts.push_back(&*rest);
    }
  }
  return {*document_, parts};
}

bool Schema::is_map() const {
  const bool invites = has("additionalProperties") || has("patternProperties") || has("propertyNames");
  return property_names().empty() && (invites || !has("properties"));
}

std::vector<std::string> Schema::property_names() const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const OrderedJson* properties : all("properties")) {
    spend(properties->size());
    for (const auto& entry : properties->get_ref<const OrderedJson::object_t&>()) {
      if (seen.insert(entry.first).second) names.push_back(entry.first);
    }
  }
  for (const std::string& name : required()) {
    if (!seen.contains(name)) names.push_back(name);
  }
  return names;
}

std::set<std::string> Schema::required() const {
  std::set<std::string> names;
  for (const OrderedJson* list : all("required")) {
    spend(list->size());
    for (const OrderedJson& name : *list) {
      require_form(name.is_string(), "required", "a list of names");
      names.insert(name.get<std::string>());
    }
  }
  return names;
}

Schema Schema::property(const std::string& name) const {
  Parts parts;
  for (const OrderedJson* part : parts_) {
    const auto declared = part->find("properties");
    spend(declared != part->end() ? declared->size() / 16 : 0);
    if (declared != part->end() && declared->contains(name)) {
      parts.push_back(&(*declared)[name]);
    } else if (part->contains("additionalProperties")) {
      parts.push_back(&(*part)["additionalProperties"]);
    }
  }
  if (has("patternProperties")) refuse_keyword("patternProperties", "it stands beside named properties");
  return {*document_, parts};
}

Schema Schema::map_key() const { return {*document_, all("propertyNames")}; }

/// Where there is a pattern, every key is made to match it.
Schema Schema::map_value() const {
  Parts parts;
  for (const OrderedJson* part : parts_) {
    const auto patterns = part->find("patternProperties");
    if (patterns != part->end() && !patterns->empty()) {
      parts.push_back(&patterns->front());
    } else if (part->contains("additionalProperties")) {
      parts.push_back(&(*part)["additionalProperties"]);
    }
  }
  return {*document_, parts};
}

}  // namespace bitmill::grammar
