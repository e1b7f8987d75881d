// WordPiece: the longest token that starts the rest of the word, again and again.
#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/word_model.h"
#include "text/unicode.h"

namespace bitmill::text {
namespace {

class WordPiece {
 public:
  WordPiece(std::shared_ptr<const Vocabulary> vocabulary, WordPieceOptions options)
      : vocabulary_(std::move(vocabulary)), options_(std::move(options)) {
    if (options_.unknown == kNoToken) fail(ErrorKind::bad_file, "the WordPiece vocabulary has no unknown token");
    for (int32_t id = 0; id < vocabulary_->size(); ++id) longest_ = std::max(longest_, vocabulary_->text(id).size());
  }

  void operator()(std::string_view word, std::vector<int32_t>& ids) const {
    const size_t start = ids.size();
    if (unicode::count_characters(word) <= options_.max_characters && cover(word, ids)) return;
    ids.resize(start);
    ids.push_back(options_.unknown);
  }

 private:
  bool cover(std::string_view word, std::vector<int32_t>& ids) const {
    const std::string& mark = options_.first_prefix;
    std::string candidate;
    for (const std::string* prefix = &options_.first_prefix; !word.empty(); prefix = &options_.later_prefix) {
      candidate.assign(*prefix).append(word.substr(0, longest_));
      // Where only first pieces are marked, that mark in the text must not pass for the start of a word.
      if (prefix->empty() && !mark.empty() && word.starts_with(mark)) candidate = mark;
      int32_t id = kNoToken;
      while (candidate.size() > prefix->size() && (id = vocabulary_->find_plain(candidate)) == kNoToken) {
        candidate.pop_back();
      }
      if (id == kNoToken) return false;
      ids.push_back(id);
      word.remove_prefix(candidate.size() - prefix->size());
    }
    return true;
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  WordPieceOptions options_;
  size_t longest_ = 0;
};

}  // namespace

WordModel word_piece(std::shared_ptr<const Vocabulary> vocabulary, WordPieceOptions options) {
  return WordPiece(std::move(vocabulary), std::move(options));
}

}  // namespace bitmill::text
