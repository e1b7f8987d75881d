// Responses are written as text: a stream sends one for every token, and a tree of values would cost several times
// more.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace bitmill::server {

/// With its quotes. Invalid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);
std::string floats_json(std::span<const float> values);

/// Adds to the inside of a JSON list or object.
inline void append_item(std::string& items, std::string_view item) {
  if (item.empty()) return;
  if (!items.empty()) items += ',';
  items += item;
}

}  // namespace bitmill::server
