// Python's string operations, on marked text.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace bitmill::jinja {

/// `str.isspace`, which counts the four ASCII separators too.
bool is_space(char32_t code);

/// Unlike `string_view::find`, in linear time on any input.
size_t find_text(std::string_view text, std::string_view part, size_t offset = 0);

/// A whole text as a decimal number, whatever the locale.
std::optional<double> parse_real(const std::string& text);

/// Spaces are stripped unless `characters` is present.
MarkedText strip(const MarkedText& text, const Value& characters, bool left = true, bool right = true);
/// Splits at runs of spaces unless `separator` is present, and at most `limit` times if that is present and not
/// negative.
Items split(const MarkedText& text, const Value& separator, const Value& limit = {});
Items rsplit(const MarkedText& text, const Value& separator, const Value& limit);
Items split_lines(const MarkedText& text, bool keep_ends = false);
MarkedText join(const MarkedText& separator, const Items& items);
MarkedText replace(const MarkedText& text, const MarkedText& from, const MarkedText& to, const Value& limit);

enum class Case : uint8_t {
  lower,
  upper,
  capitalize,
  title_method,  // a word starts after anything but a letter
  title_filter,  // a word starts after a space, a hyphen or an opening bracket
};
MarkedText change_case(const MarkedText& text, Case to);

}  // namespace bitmill::jinja
