// The normalizers and pre-tokenizers.
#include "text/tokenizer/steps.h"

#include <array>
#include <utility>

#include "text/tokenizer/limits.h"

namespace bitmill::text {
namespace {

/// `write(result, code)` appends what a character becomes.
template <class Write>
std::string map_characters(std::string_view text, Write write) {
  std::string result;
  result.reserve(text.size());
  for (size_t offset = 0; offset < text.size();) write(result, unicode::next(text, offset));
  return result;
}

/// The blocks that `tokenizers` takes for Chinese. They differ from Unicode's at U+2B820.
bool is_han(char32_t code) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> kBlocks{{{0x3400, 0x4DBF},
                                                                  {0x4E00, 0x9FFF},
                                                                  {0xF900, 0xFAFF},
                                                                  {0x20000, 0x2A6DF},
                                                                  {0x2A700, 0x2B81F},
                                                                  {0x2B920, 0x2CEAF},
                                                                  {0x2F800, 0x2FA1F}}};
  return std::ranges::any_of(kBlocks, [&](auto block) { return code >= block.first && code <= block.second; });
}

bool is_noise(char32_t code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  const std::string_view category = unicode::category(code);
  return code == 0xFFFD || category == "Cc" || category == "Cf" || category == "Co";
}

/// Bytes that print in Latin-1 stand for themselves; the other 68 count up from U+0100.
constexpr auto kByteSpelling = [] {
  std::array<char32_t, 256> codes{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < codes.size(); ++byte) {
    const bool prints = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = prints ? byte : spare++;
  }
  return codes;
}();

constexpr auto kSpelledByte = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kByteSpelling[byte]] = byte;
  return bytes;
}();

/// Whether a word runs on from one stretch of text into the next.
bool joins(Delimiter delimiter, bool previous_matched, bool matched) {
  switch (delimiter) {
    case Delimiter::merged_with_previous: return matched && !previous_matched;
    case Delimiter::merged_with_next: return previous_matched && !matched;
    case Delimiter::contiguous: return matched == previous_matched;
    default: return false;
  }
}

}  // namespace

Normalizer normal_form(unicode::Form form) {
  return [form](std::string_view text) { return unicode::normalize(text, form); };
}

Normalizer lowercase() {
  return [](std::string_view text) { return map_characters(text, unicode::append_lower); };
}

Normalizer strip_marks() {
  return [](std::string_view text) {
    return map_characters(text, [](std::string& result, char32_t code) {
      if (unicode::category(code)[0] != 'M') unicode::append(result, code);
    });
  };
}

Normalizer strip_spaces(bool left, bool right) {
  return [=](std::string_view text) {
    if (left) text.remove_prefix(unicode::skip(text, 0, unicode::is_space));
    if (right) text = text.substr(0, unicode::skip_back(text, text.size(), unicode::is_space));
    return std::string(text);
  };
}

Normalizer prepend(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text) {
    return text.empty() ? std::string() : std::string(prefix).append(text);
  };
}

Normalizer replace(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text) {
    std::string result;
    size_t offset = 0;
    while (const auto match = pattern.find(text, offset)) {
      result.append(text.substr(offset, match->begin - offset)).append(replacement);
      check_growth(text.size(), result.size());
      offset = match->end;
    }
    return result.append(text.substr(offset));
  };
}

Normalizer bert_normalizer(BertOptions options) {
  return [options](std::string_view text) {
    std::string cleaned = map_characters(text, [&](std::string& result, char32_t code) {
      if (options.clean && is_noise(code)) return;
      const bool spaced = options.space_han && is_han(code);
      if (spaced) result += ' ';
      unicode::append(result, options.clean && unicode::is_space(code) ? U' ' : code);
      if (spaced) result += ' ';
    });
    if (options.strip_accents) cleaned = unicode::normalize(cleaned, unicode::Form::nfd);
    return map_characters(cleaned, [&](std::string& result, char32_t code) {
      if (options.strip_accents && unicode::category(code) == "Mn") return;
      (options.lowercase ? unicode::append_lower : unicode::append)(result, code);
    });
  };
}

PreTokenizer split(Pattern pattern, Delimiter delimiter, bool invert) {
  return [pattern = std::move(pattern), delimiter, invert](std::string_view text, bool first, const WordSink& emit) {
    size_t begin = 0;  // the word being gathered is [begin, end)
    size_t end = 0;
    bool last_matched = false;
    const auto flush = [&] {
      const bool removed = delimiter == Delimiter::removed && last_matched;
      if (end > begin && !removed) emit(text.substr(begin, end - begin), first && begin == 0);
      begin = end;
    };
    const auto extend = [&](size_t to, bool matched) {
      if (!joins(delimiter, last_matched, matched)) flush();
      end = to;
      last_matched = matched;
    };
    while (const auto match = pattern.find(text, end)) {
      if (match->begin > end) extend(match->begin, invert);
      extend(match->end, !invert);
    }
    if (end < text.size()) extend(text.size(), invert);
    flush();
  };
}

PreTokenizer bert_words() {
  const std::string punctuation(kPunctuation);
  return split(Pattern(punctuation + R"(|[^\s)" + punctuation.substr(1) + "+"), Delimiter::removed, /*invert=*/true);
}

PreTokenizer ensure_prefix(std::string prefix, Prefix when) {
  return [prefix = std::move(prefix), when](std::string_view text, bool first, const WordSink& emit) {
    const bool wanted = when == Prefix::always || (when == Prefix::first && first);
    if (wanted && !text.starts_with(prefix)) {
      emit(std::string(prefix).append(text), first);
    } else {
      emit(text, first);
    }
  };
}

PreTokenizer rewrite(Normalizer normalizer) {
  return [normalizer = std::move(normalizer)](std::string_view text, bool first, const WordSink& emit) {
    if (const std::string word = normalizer(text); !word.empty()) emit(word, first);
  };
}

std::vector<PreTokenizer> metaspace(Prefix when, bool cut) {
  const std::string mark(kSpaceMark);
  std::vector steps{rewrite(replace(Pattern::literal(" "), mark)), ensure_prefix(mark, when)};
  if (cut) steps.push_back(split(Pattern::literal(mark), Delimiter::merged_with_next));
  return steps;
}

std::string spelling_of_bytes(std::string_view bytes) {
  std::string spelled;
  for (const char byte : bytes) unicode::append(spelled, kByteSpelling[static_cast<uint8_t>(byte)]);
  return spelled;
}

PreTokenizer spell_bytes() {
  return [](std::string_view text, bool first, const WordSink& emit) { emit(spelling_of_bytes(text), first); };
}

std::optional<std::string> unspell_bytes(std::string_view spelled) {
  std::string bytes;
  for (size_t offset = 0; offset < spelled.size();) {
    const char32_t code = unicode::next(spelled, offset);
    if (code >= kSpelledByte.size() || kSpelledByte[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kSpelledByte[code]);
  }
  return bytes;
}

}  // namespace bitmill::text
