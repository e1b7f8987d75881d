// The algorithms that turn one word into tokens.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace bitmill::text {

/// Appends the tokens of a word to `ids`.
using WordModel = std::function<void(std::string_view word, std::vector<int32_t>& ids)>;

struct BpeOptions {
  int32_t unknown = kNoToken;  // for a character with no token; without it, the character is dropped
  bool fuse_unknown = false;   // one such token for a run of them
  bool byte_fallback = false;  // but first try the tokens <0x00> to <0xFF>
  bool whole_words = false;    // a word that is a token is taken as it is, whatever the merges say
  std::string last_suffix;     // marks the token of a word's last character, as CLIP's "</w>" does
};

using MergeRule = std::pair<std::string_view, std::string_view>;
/// Reads "left right".
MergeRule parse_merge(std::string_view line);

/// Byte-pair encoding in which earlier merges go first.
WordModel bpe_from_merges(std::shared_ptr<const Vocabulary> vocabulary, std::span<const MergeRule> merges,
                          BpeOptions options);
/// SentencePiece's form of it: any two tokens that spell a third merge, the highest score first.
WordModel bpe_from_scores(std::shared_ptr<const Vocabulary> vocabulary, std::span<const float> scores,
                          BpeOptions options);

struct UnigramOptions {
  int32_t unknown = kNoToken;  // for a run of characters with no token
  bool byte_fallback = false;  // but first try the tokens <0x00> to <0xFF>
};
/// `scores` are those of the first tokens. Any others were added later, and are never part of a word.
WordModel unigram(std::shared_ptr<const Vocabulary> vocabulary, std::vector<double> scores, UnigramOptions options);

struct WordPieceOptions {
  int32_t unknown = kNoToken;
  std::string first_prefix;  // how a word's first piece is marked
  std::string later_prefix;  // and its others
  size_t max_characters = 100;
};
WordModel word_piece(std::shared_ptr<const Vocabulary> vocabulary, WordPieceOptions options);

}  // namespace bitmill::text
