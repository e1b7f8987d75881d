// Unicode's tables come from utf8proc.
#include "text/unicode.h"

#include <utf8proc.h>

#include <utility>

#include <array>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"

namespace bitmill::unicode {
namespace {

/// The length of the valid character that `bytes` starts with, or 0.
size_t valid_length(std::string_view bytes) {
  if (static_cast<uint8_t>(bytes[0]) < 0x80) return 1;
  int32_t code = 0;
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  return static_cast<size_t>(std::max<ptrdiff_t>(utf8proc_iterate(data, std::ssize(bytes), &code), 0));
}

size_t valid_prefix(std::string_view bytes) {
  size_t at = 0;
  for (size_t length = 1; at < bytes.size() && length > 0; at += length) length = valid_length(bytes.substr(at));
  return at;
}

/// For bytes that start with no valid character: how many of them are at least the beginning of one. They are if
/// the lowest or the highest continuation bytes would complete it.
size_t unfinished_length(std::string_view bytes) {
  for (size_t length = std::min<size_t>(bytes.size(), 3); length > 0; --length) {
    for (const char filler : {'\x80', '\xBF'}) {
      if (valid_length(std::string(bytes.substr(0, length)).append(3, filler)) > 0) return length;
    }
  }
  return 0;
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
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(code), bytes.data()));
}

size_t end_of_grapheme(std::string_view text, size_t offset) {
  utf8proc_int32_t state = 0;
  char32_t last = next(text, offset);
  return skip(text, offset, [&](char32_t code) {
    return !utf8proc_grapheme_break_stateful(static_cast<utf8proc_int32_t>(std::exchange(last, code)),
                                             static_cast<utf8proc_int32_t>(code), &state);
  });
}

size_t count_characters(std::string_view text) {
  return text.size() - static_cast<size_t>(std::ranges::count_if(text, is_continuation));
}

bool is_valid(std::string_view bytes) { return valid_prefix(bytes) == bytes.size(); }

size_t append_repaired(std::string& text, std::string_view bytes) {
  while (true) {
    const size_t valid = valid_prefix(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    const size_t unfinished = unfinished_length(bytes);
    if (unfinished == bytes.size()) return unfinished;
    text += kReplacement;
    bytes.remove_prefix(std::max<size_t>(unfinished, 1));
  }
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

void bitmill::require_utf8(std::string_view text, std::string_view what) {
  const size_t valid = unicode::valid_prefix(text);
  if (valid == text.size()) return;
  fail(ErrorKind::invalid_argument, "{} is not UTF-8 (byte 0x{:02X} in line {}); save it as UTF-8", what,
       static_cast<uint8_t>(text[valid]), 1 + std::ranges::count(text.substr(0, valid), '\n'));
}
