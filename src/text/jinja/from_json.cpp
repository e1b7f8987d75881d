#include "text/jinja/from_json.h"

#include <nlohmann/json.hpp>

#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

Value marked(std::string_view text) { return MarkedText(unicode::repaired(text), /*marked=*/true); }

}  // namespace

Value from_json(const OrderedJson& json) {
  if (json.is_null()) return Value::none();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number()) return json.get<double>();
  if (json.is_binary()) return Value::long_integer(std::string(json.get_binary().begin(), json.get_binary().end()));
  if (json.is_string()) return marked(json.get_ref<const std::string&>());
  if (json.is_array()) {
    Items items;
    for (const OrderedJson& item : json) items.push_back(from_json(item));
    return Value::list(std::move(items));
  }
  Entries entries;
  for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>()) {
    entries.emplace_back(marked(key), from_json(value));
  }
  return Value::dict(std::move(entries));
}

}  // namespace bitmill::jinja
