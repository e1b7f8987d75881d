// UTF-8, character classes, case and normal forms.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace bitmill {

/// For text that a user gives. Throws `invalid_argument`, naming `what` and the line, unless it is valid UTF-8.
void require_utf8(std::string_view text, std::string_view what);

}  // namespace bitmill

namespace bitmill::unicode {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";  // U+FFFD

constexpr bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80U; }

/// Reads the character at `offset` and steps over it. Invalid UTF-8 gives some value, and stays within the text.
inline char32_t next(std::string_view text, size_t& offset) {
  const auto lead = static_cast<uint8_t>(text[offset++]);
  if (lead < 0xC0U) return lead;
  const int length = std::min(std::countl_one(lead), 4);
  char32_t code = lead & (0x7FU >> length);
  for (int i = 1; i < length && offset < text.size(); ++i) {
    code = code << 6 | (static_cast<uint8_t>(text[offset++]) & 0x3FU);
  }
  return code;
}

/// Steps back over the character that ends at `offset`, and returns it.
inline char32_t previous(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && is_continuation(text[offset])) --offset;
  size_t start = offset;
  return next(text, start);
}

/// The end of the run of characters that starts at `offset` and that `belongs` accepts.
template <class Predicate>
size_t skip(std::string_view text, size_t offset, const Predicate& belongs) {
  for (size_t ahead = offset; ahead < text.size() && belongs(next(text, ahead));) offset = ahead;
  return offset;
}

/// The start of such a run that ends at `offset`.
template <class Predicate>
size_t skip_back(std::string_view text, size_t offset, const Predicate& belongs) {
  for (size_t behind = offset; behind > 0 && belongs(previous(text, behind));) offset = behind;
  return offset;
}

void append(std::string& text, char32_t code);
/// Of the extended grapheme cluster that starts at `offset`.
size_t end_of_grapheme(std::string_view text, size_t offset);
size_t count_characters(std::string_view text);

bool is_valid(std::string_view bytes);
/// Appends `bytes` to `text` with one U+FFFD for each maximal invalid sequence, as Python and browsers do.
/// A character that the end cuts short is left out; returns how many bytes that is.
size_t append_repaired(std::string& text, std::string_view bytes);
/// The same for a whole text, in which a character cut short is invalid too.
std::string repaired(std::string_view bytes);

/// The general category, such as "Lu".
std::string_view category(char32_t code);
/// The White_Space property.
bool is_space(char32_t code);
/// What `\w` matches.
bool is_word(char32_t code);

/// One character at a time, with no regard to its neighbours.
void append_lower(std::string& text, char32_t code);
void append_upper(std::string& text, char32_t code);

enum class Form : uint8_t { nfc, nfd, nfkc, nfkd };
std::string normalize(std::string_view text, Form form);

}  // namespace bitmill::unicode
