// Unicode's tables come from utf8proc.
#include "text/unicode.h"

#include <utf8proc.h>

#include <array>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace bitmill::unicode {
namespace {

struct Sequence {
  size_t length;  // of the longest start of a valid character, at least 1
  bool whole;
  bool cut_short;
};

/// Table 3-7 of the Unicode standard: the lead byte narrows the range of the second, which rules out overlong forms,
/// surrogates and values past U+10FFFF.
Sequence measure(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, lead < 0x80, false};
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  for (size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {i, false, true};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {i, false, false};
  }
  return {length, true, false};
}

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// By combining class; marks of one class keep their order.
void order_marks(std::span<int32_t> marks) {
  std::map<int, std::vector<int32_t>> classes;
  for (const int32_t mark : marks) classes[combining_class(mark)].push_back(mark);
  auto next = marks.begin();
  for (const auto& entry : classes) next = std::ranges::copy(entry.second, next).out;
}

void decompose(std::string_view text, utf8proc_option_t options, std::vector<int32_t>& codes) {
  codes.clear();
  std::array<int32_t, 32> parts{};  // the longest decomposition has 18
  for (size_t offset = 0; offset < text.size();) {
    const auto code = static_cast<int32_t>(next(text, offset));
    const auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
    if (count > 0) codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  // utf8proc orders marks by exchanging neighbours, which takes quadratic time on a long run of them.
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run, codes.end(), [](int32_t code) { return combining_class(code) == 0; });
    if (end - run > 1) order_marks({run, end});
    run = end == run ? run + 1 : end;
  }
}

}  // namespace

void append(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int tail = 1 + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  text += static_cast<char>(0xFF80U >> tail | code >> (6 * tail));
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
}

size_t count_characters(std::string_view text) {
  return text.size() - static_cast<size_t>(std::ranges::count_if(text, is_continuation));
}

bool is_valid(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = measure(bytes);
    if (!sequence.whole) return false;
    bytes.remove_prefix(sequence.length);
  }
  return true;
}

size_t append_repaired(std::string& text, std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = measure(bytes);
    if (sequence.cut_short) break;
    text += sequence.whole ? bytes.substr(0, sequence.length) : kReplacement;
    bytes.remove_prefix(sequence.length);
  }
  return bytes.size();
}

std::string repaired(std::string_view bytes) {
  std::string text;
  if (append_repaired(text, bytes) > 0) text += kReplacement;
  return text;
}

std::string_view category(char32_t code) { return {utf8proc_category_string(static_cast<int32_t>(code)), 2}; }

bool is_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return code == 0x85 || category(code)[0] == 'Z';
}

bool is_word(char32_t code) {
  constexpr std::array<std::pair<char32_t, char32_t>, 5> kJoinersAndEnclosedLetters{
      {{0x200C, 0x200D}, {0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}}};
  for (const auto& [first, last] : kJoinersAndEnclosedLetters) {
    if (code >= first && code <= last) return true;
  }
  const std::string_view name = category(code);
  return name[0] == 'L' || name[0] == 'M' || name == "Nd" || name == "Nl" || name == "Pc";
}

void append_lower(std::string& text, char32_t code) {
  append(text, static_cast<char32_t>(utf8proc_tolower(static_cast<int32_t>(code))));
  if (code == U'İ') append(text, 0x307);  // the only character whose lower case is two
}

void append_upper(std::string& text, char32_t code) {
  if (code == U'ß') {
    text += "SS";
  } else {
    append(text, static_cast<char32_t>(utf8proc_toupper(static_cast<int32_t>(code))));
  }
}

std::string normalize(std::string_view text, Form form) {
  const bool compose = form == Form::nfc || form == Form::nfkc;
  const bool compatible = form == Form::nfkc || form == Form::nfkd;
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) | (compatible ? UTF8PROC_COMPAT : 0));
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> codes;
  // ASCII is in every form and never joins what precedes it, so only the other runs are worked on, each with the
  // character before it.
  while (!text.empty()) {
    const auto other = static_cast<size_t>(std::ranges::find_if_not(text, is_ascii) - text.begin());
    if (other == text.size()) return result += text;
    const auto end = static_cast<size_t>(std::find_if(text.begin() + other, text.end(), is_ascii) - text.begin());
    const size_t begin = other == 0 ? 0 : other - 1;
    result += text.substr(0, begin);
    decompose(text.substr(begin, end - begin), options, codes);
    if (compose) codes.resize(static_cast<size_t>(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options)));
    for (const int32_t code : codes) append(result, static_cast<char32_t>(code));
    text.remove_prefix(end);
  }
  return result;
}

}  // namespace bitmill::unicode
