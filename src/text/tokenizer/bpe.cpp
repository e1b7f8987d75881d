// Byte-pair encoding: of all neighbouring tokens, merge the pair of lowest rank, the leftmost first, until none is
// left.
#include <algorithm>
#include <array>
#include <map>
#include <queue>

#include "base/error.h"
#include "base/fuzzing.h"
#include "text/tokenizer/pair_map.h"
#include "text/tokenizer/word_model.h"
#include "text/unicode.h"

namespace bitmill::text {
namespace {

constexpr uint32_t kNoRank = UINT32_MAX;
constexpr size_t kShortWord = 48;  // up to this many tokens, scanning for the best pair beats a queue

struct Merge {
  uint32_t rank = kNoRank;
  int32_t id = kNoToken;
};

/// Gives out (rank, position) in order. Merging sweeps from left to right, so a rank's positions mostly arrive sorted
/// and skip the heap: a word of one repeated character takes linear time.
class MergeQueue {
 public:
  [[nodiscard]] bool empty() const { return ranks_.empty(); }

  void push(uint32_t rank, uint32_t position) {
    Positions& positions = ranks_[rank];
    if (positions.sorted.empty() || positions.sorted.back() <= position) {
      positions.sorted.push_back(position);
    } else {
      positions.late.push(position);
    }
  }

  std::pair<uint32_t, uint32_t> pop() {
    const uint32_t rank = ranks_.begin()->first;
    auto& [sorted, taken, late] = ranks_.begin()->second;
    const bool is_late = !late.empty() && (taken == sorted.size() || late.top() < sorted[taken]);
    const uint32_t position = is_late ? late.top() : sorted[taken++];
    if (is_late) late.pop();
    if (late.empty() && taken == sorted.size()) ranks_.erase(ranks_.begin());
    return {rank, position};
  }

 private:
  struct Positions {
    std::vector<uint32_t> sorted;
    size_t taken = 0;
    std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> late;
  };
  std::map<uint32_t, Positions> ranks_;
};

class Bpe {
 public:
  Bpe(std::shared_ptr<const Vocabulary> vocabulary, BpeOptions options, size_t expected_merges)
      : vocabulary_(std::move(vocabulary)), options_(std::move(options)) {
    merges_.reserve(expected_merges);
    for (char32_t code = 0; code < common_.size(); ++code) {
      std::string character;
      unicode::append(character, code);
      common_[code] = vocabulary_->find_plain(character);
    }
    for (size_t byte = 0; byte < bytes_.size(); ++byte) {
      bytes_[byte] = options_.byte_fallback ? vocabulary_->find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
    }
  }

  void add(int32_t left, int32_t right, Merge merge) {
    if (vocabulary_->is_markup(merge.id)) return;
    merges_.set(left, right, merge);
    joints_[joint(left, right)] = true;
  }

  void operator()(std::string_view word, std::vector<int32_t>& ids) const {
    if (const int32_t id = options_.whole_words ? vocabulary_->find_plain(word) : kNoToken; id != kNoToken) {
      ids.push_back(id);
      return;
    }
    size_t kept = ids.size();
    append_characters(word, ids);
    // SentencePiece models take a whole text as one word. It falls apart wherever no merge can join two characters.
    const bool is_long = ids.size() - kept > kShortWord;
    for (size_t begin = kept, end = kept; begin < ids.size(); begin = end) {
      end = is_long ? begin + 1 : ids.size();
      while (end < ids.size() && joints_[joint(ids[end - 1], ids[end])]) ++end;
      const std::span<int32_t> part = std::span(ids).subspan(begin, end - begin);
      const size_t count = part.size() <= kShortWord ? merge_short(part) : merge_long(part);
      for (const int32_t id : part.first(count)) ids[kept++] = id;
    }
    ids.resize(kept);
  }

 private:
  static constexpr int kJointBits = kFuzzing ? 10 : 22;

  /// A hash of the two characters that meet between two tokens. A collision only costs a cut.
  [[nodiscard]] size_t joint(int32_t left, int32_t right) const {
    const std::string_view before = vocabulary_->text(left);
    const std::string_view after = vocabulary_->text(right);
    if (before.empty() || after.empty()) return 0;
    size_t end = before.size();
    size_t start = 0;
    return hash_pair(make_pair_key(unicode::previous(before, end), unicode::next(after, start)), kJointBits);
  }

  [[nodiscard]] Merge merge_of(int32_t left, int32_t right) const { return merges_.find(left, right, {}); }

  void append_characters(std::string_view word, std::vector<int32_t>& ids) const {
    const auto byte_token = [&](char byte) { return bytes_[static_cast<uint8_t>(byte)]; };
    bool after_unknown = false;
    for (size_t offset = 0; offset < word.size();) {
      const size_t begin = offset;
      const char32_t code = unicode::next(word, offset);
      const std::string_view character = word.substr(begin, offset - begin);
      const bool is_marked = offset == word.size() && !options_.last_suffix.empty();
      const int32_t id = is_marked ? vocabulary_->find_plain(std::string(character) + options_.last_suffix)
                         : code < common_.size() ? common_[code]
                                                 : vocabulary_->find_plain(character);
      const bool fused = std::exchange(after_unknown, false) && options_.fuse_unknown;
      if (id != kNoToken) {
        ids.push_back(id);
      } else if (std::ranges::count(character, kNoToken, byte_token) == 0) {
        for (const char byte : character) ids.push_back(byte_token(byte));
      } else if (options_.unknown != kNoToken) {
        if (!fused) ids.push_back(options_.unknown);
        after_unknown = true;
      }
    }
  }

  // Both merge in place, and return how many tokens are left.
  [[nodiscard]] size_t merge_short(std::span<int32_t> ids) const {
    std::array<Merge, kShortWord> merges;  // merges[i] joins tokens i and i + 1
    size_t count = ids.size();
    for (size_t i = 0; i + 1 < count; ++i) merges[i] = merge_of(ids[i], ids[i + 1]);
    while (count > 1) {
      size_t best = 0;
      for (size_t i = 1; i + 1 < count; ++i) best = merges[i].rank < merges[best].rank ? i : best;
      if (merges[best].rank == kNoRank) break;
      ids[best] = merges[best].id;
      --count;
      for (size_t i = best + 1; i < count; ++i) {
        ids[i] = ids[i + 1];
        merges[i] = merges[i + 1];
      }
      if (best > 0) merges[best - 1] = merge_of(ids[best - 1], ids[best]);
      if (best + 1 < count) merges[best] = merge_of(ids[best], ids[best + 1]);
    }
    return count;
  }

  [[nodiscard]] size_t merge_long(std::span<int32_t> ids) const {
    // A token lives in the first of the cells that it covers. Its first and last cells hold its width, which leads to
    // both neighbours.
    const auto size = static_cast<uint32_t>(ids.size());
    std::vector<uint32_t> widths(size, 1);
    const auto merge_at = [&](uint32_t left) {
      const uint32_t right = left + widths[left];
      return ids[left] == kNoToken || right >= size ? Merge{} : merge_of(ids[left], ids[right]);
    };
    MergeQueue queue;
    const auto offer = [&](uint32_t left) {
      if (const uint32_t rank = merge_at(left).rank; rank != kNoRank) queue.push(rank, left);
    };
    for (uint32_t left = 0; left < size; ++left) offer(left);
    while (!queue.empty()) {
      const auto [rank, left] = queue.pop();
      const Merge merge = merge_at(left);
      if (merge.rank != rank) continue;  // one of the two has merged with another since
      const uint32_t right = left + widths[left];
      const uint32_t width = widths[left] + widths[right];
      ids[left] = merge.id;
      ids[right] = kNoToken;
      widths[left] = widths[left + width - 1] = width;
      if (left > 0) offer(left - widths[left - 1]);
      offer(left);
    }
    return std::remove(ids.begin(), ids.end(), kNoToken) - ids.begin();
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  BpeOptions options_;
  PairMap<Merge> merges_;
  std::vector<bool> joints_ = std::vector<bool>(size_t{1} << kJointBits);
  std::array<int32_t, kFuzzing ? 0x80 : 0x800> common_{};  // the token of each character of one or two bytes
  std::array<int32_t, 256> bytes_{};
};

}  // namespace

MergeRule parse_merge(std::string_view line) {
  const size_t space = line.find(' ', 1);
  if (space == std::string_view::npos) fail(ErrorKind::bad_file, "the merge \"{}\" is not two tokens", line);
  return {line.substr(0, space), line.substr(space + 1)};
}

WordModel bpe_from_merges(std::shared_ptr<const Vocabulary> vocabulary, std::span<const MergeRule> merges,
                          BpeOptions options) {
  const Vocabulary& tokens = *vocabulary;
  Bpe bpe(std::move(vocabulary), std::move(options), merges.size());
  std::string joined;
  uint32_t rank = 0;
  for (const auto& [left, right] : merges) {
    joined.assign(left).append(right);
    const std::array ids{tokens.find(left), tokens.find(right), tokens.find(joined)};
    if (std::ranges::count(ids, kNoToken) > 0) {
      fail(ErrorKind::bad_file, "the merge \"{} {}\" needs a token that is not in the vocabulary", left, right);
    }
    bpe.add(ids[0], ids[1], {rank++, ids[2]});
  }
  return bpe;
}

WordModel bpe_from_scores(std::shared_ptr<const Vocabulary> vocabulary, std::span<const float> scores,
                          BpeOptions options) {
  const Vocabulary& tokens = *vocabulary;
  invariant(std::ssize(scores) == tokens.size(), "one score a token");
  Bpe bpe(std::move(vocabulary), std::move(options), 2 * scores.size());
  for (int32_t id = 0; id < tokens.size(); ++id) {
    if (tokens.kind(id) != TokenKind::normal) continue;
    // The bits of a float, arranged so that a higher score is a lower number and equal scores tie.
    const auto bits = std::bit_cast<uint32_t>(scores[id] + 0.0F);
    const uint32_t rank = bits >> 31 != 0 ? bits : bits ^ 0x7FFFFFFFU;
    const std::string_view text = tokens.text(id);
    for (size_t cut = 1; cut < text.size(); ++cut) {
      const int32_t left = unicode::is_continuation(text[cut]) ? kNoToken : tokens.find(text.substr(0, cut));
      const int32_t right = left == kNoToken ? kNoToken : tokens.find(text.substr(cut));
      if (right != kNoToken) bpe.add(left, right, {rank, id});
    }
  }
  return bpe;
}

}  // namespace bitmill::text
