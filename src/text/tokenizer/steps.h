// What happens to text before the word model: normalizers rewrite it, and pre-tokenizers cut it into words.
// Each does what its namesake in tokenizer.json does.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace bitmill::text {

constexpr std::string_view kSpaceMark = "▁";  // U+2581, SentencePiece's spelling of a space

using Normalizer = std::function<std::string(std::string_view text)>;

Normalizer normal_form(unicode::Form form);
Normalizer lowercase();
Normalizer strip_marks();
Normalizer strip_spaces(bool left, bool right);
Normalizer prepend(std::string prefix);
Normalizer replace(Pattern pattern, std::string replacement);
/// Throws `bad_file` for a damaged table, now or when a text reaches the damage.
Normalizer precompiled(std::string_view table);

struct BertOptions {
  bool clean = true;
  bool space_han = true;
  bool strip_accents = true;
  bool lowercase = true;
};
Normalizer bert_normalizer(BertOptions options);

/// `first` says that the word starts the whole input. Words are never empty.
using WordSink = std::function<void(std::string_view word, bool first)>;
using PreTokenizer = std::function<void(std::string_view text, bool first, const WordSink& emit)>;

/// What becomes of the matches.
enum class Delimiter : uint8_t { isolated, removed, merged_with_previous, merged_with_next, contiguous };
PreTokenizer split(Pattern pattern, Delimiter delimiter = Delimiter::isolated, bool invert = false);

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kPunctuation = R"([\p{P}!-/:-@\[-`{-~])";
PreTokenizer bert_words();

enum class Prefix : uint8_t { never, first, always };
/// Puts `prefix` before words that do not start with it.
PreTokenizer ensure_prefix(std::string prefix, Prefix when);
PreTokenizer rewrite(Normalizer normalizer);
/// Spaces become marks, and one goes in front. With `cut`, each mark starts a word.
std::vector<PreTokenizer> metaspace(Prefix when, bool cut);

/// Spells each byte as a printable character, as GPT-2 does.
PreTokenizer spell_bytes();
std::string spelling_of_bytes(std::string_view bytes);
/// The bytes that such a spelling stands for, if it is one.
std::optional<std::string> unspell_bytes(std::string_view spelled);

}  // namespace bitmill::text
