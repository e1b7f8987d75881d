#include "text/exact_json.h"

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/literal.h"

namespace bitmill {
namespace {

constexpr size_t kDigitsThatFit = 18;  // in 64 bits, whatever they are

bool has_long_run_of_digits(std::string_view text) {
  size_t run = 0;
  for (const char c : text) {
    run = c >= '0' && c <= '9' ? run + 1 : 0;
    if (run > kDigitsThatFit) return true;
  }
  return false;
}

void write(const OrderedJson& value, std::string& text) {
  if (value.is_binary()) {
    text += spelling_of(value);
  } else if (!value.is_structured()) {
    text += value.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace);
  } else {
    text += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) text += ',';
      if (value.is_object()) {
        write(item.key(), text);
        text += ':';
      }
      write(*item, text);
    }
    text += value.is_object() ? '}' : ']';
  }
}

}  // namespace

OrderedJson parse_exact_json(std::string_view text, std::string_view source) {
  OrderedJson value = parse_ordered_json(text, source);
  if (!has_long_run_of_digits(text)) return value;
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  return reply::parse_literal(text, {.round_reals = true}).value_or(std::move(value));
}

std::optional<OrderedJson> parse_arguments(std::string_view text) {
  std::optional<OrderedJson> value = reply::parse_literal(trimmed(text).empty() ? "{}" : text, {.round_reals = true});
  if (value && value->is_object()) return value;
  return std::nullopt;
}

std::string json_text(const OrderedJson& value) {
  std::string text;
  write(value, text);
  return text;
}

OrderedJson spelled_number(std::string_view spelling) {
  return OrderedJson::binary(std::vector<uint8_t>(spelling.begin(), spelling.end()));
}

std::string_view spelling_of(const OrderedJson& value) {
  if (!value.is_binary()) return {};
  return {reinterpret_cast<const char*>(value.get_binary().data()), value.get_binary().size()};
}

}  // namespace bitmill
