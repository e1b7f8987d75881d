// Unigram: of all the ways to cover a word with tokens, the one whose scores have the highest sum.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/word_model.h"
#include "text/unicode.h"

namespace bitmill::text {
namespace {

constexpr double kUnknownPenalty = 10;  // a character with no token scores this far below the worst one

class Unigram {
 public:
  Unigram(std::shared_ptr<const Vocabulary> vocabulary, std::vector<double> scores, UnigramOptions options)
      : vocabulary_(std::move(vocabulary)), scores_(std::move(scores)), options_(options) {
    if (options_.unknown == kNoToken) fail(ErrorKind::bad_file, "the Unigram vocabulary has no unknown token");
    for (int32_t id = 0; id < std::ssize(scores_); ++id) {
      const std::string_view text = vocabulary_->text(id);
      if (vocabulary_->kind(id) == TokenKind::unused || text.empty()) continue;
      if (!std::isfinite(scores_[id]) || text.size() > kMaxUnigramBytes) {
        fail(ErrorKind::bad_file, "the Unigram token {} must have a finite score and at most {} bytes", id,
             kMaxUnigramBytes);
      }
      size_t& longest = longest_[static_cast<uint8_t>(text[0])];
      longest = std::max(longest, text.size());
      unknown_score_ = std::min(unknown_score_, scores_[id] - kUnknownPenalty);
    }
  }

  void operator()(std::string_view word, std::vector<int32_t>& ids) const {
    const std::vector<Cover> best = covers_of(word);
    const size_t first = ids.size();
    for (size_t end = word.size(); end > 0;) {
      const int32_t id = best[end].last;
      size_t start = best[end].start;
      while (id == kNoToken && start > 0 && best[start].last == kNoToken) start = best[start].start;
      id != kNoToken ? ids.push_back(id) : append_unknown_reversed(word.substr(start, end - start), ids);
      end = start;
    }
    std::reverse(ids.begin() + static_cast<ptrdiff_t>(first), ids.end());
  }

 private:
  /// The best way to cover a start of the word.
  struct Cover {
    double score = -HUGE_VAL;
    uint32_t start = 0;       // of its last token
    int32_t last = kNoToken;  // or an unknown character
  };

  /// Of equal covers the first to be found stays, as in `tokenizers` and SentencePiece.
  [[nodiscard]] std::vector<Cover> covers_of(std::string_view word) const {
    std::vector<Cover> best(word.size() + 1);
    best[0].score = 0;
    for (size_t start = 0, second = 0; start < word.size(); start = second) {
      unicode::next(word, second);
      const size_t limit = std::min(word.size(), start + longest_[static_cast<uint8_t>(word[start])]);
      for (size_t end = second;; unicode::next(word, end)) {
        const int32_t id = find(word.substr(start, end - start));
        const double score = best[start].score + (id != kNoToken ? scores_[id] : unknown_score_);
        if ((id != kNoToken || end == second) && score > best[end].score)
          best[end] = {score, static_cast<uint32_t>(start), id};
        if (end >= limit) break;
      }
    }
    return best;
  }

  [[nodiscard]] int32_t find(std::string_view text) const {
    const int32_t id = vocabulary_->find_plain(text);
    return id != kNoToken && id < std::ssize(scores_) && vocabulary_->kind(id) != TokenKind::unused ? id : kNoToken;
  }

  /// A run of unknown characters is one token, or else its bytes.
  void append_unknown_reversed(std::string_view run, std::vector<int32_t>& ids) const {
    std::vector<int32_t> bytes;
    for (const char byte : options_.byte_fallback ? run : std::string_view()) {
      bytes.push_back(vocabulary_->find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte))));
    }
    if (bytes.empty() || std::ranges::count(bytes, kNoToken) > 0) return ids.push_back(options_.unknown);
    ids.insert(ids.end(), bytes.rbegin(), bytes.rend());
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  std::vector<double> scores_;
  UnigramOptions options_;
  std::array<size_t, 256> longest_{};  // token, by its first byte
  double unknown_score_ = -kUnknownPenalty;
};

}  // namespace

WordModel unigram(std::shared_ptr<const Vocabulary> vocabulary, std::vector<double> scores, UnigramOptions options) {
  return Unigram(std::move(vocabulary), std::move(scores), options);
}

}  // namespace bitmill::text
