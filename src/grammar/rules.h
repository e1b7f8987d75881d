// A grammar in XGrammar's EBNF, as it is being written, and the limits on what compiling it may cost.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill::grammar {

/// Compiling tries every token of the vocabulary at every position of the grammar. At a literal byte nearly all fail at
/// once, so sizes are counted in those. The others are their measured cost, with a vocabulary of 150,000.
constexpr int64_t kLetterSize = 400;
constexpr int64_t kAnyCharacterSize = 1500;
constexpr int64_t kMaxSize = 400'000;
constexpr int64_t kUnrolledRepeats = 128;  // XGrammar counts those of a longer repetition
constexpr int kMaxDepth = 100;

/// Throws `invalid_argument` beyond the limits.
void check_size(int64_t size);
void check_depth(int64_t depth);

/// Matches exactly this text.
std::string literal(std::string_view text);
/// Matches one of the expressions, of which there is at least one.
std::string any_of(const std::vector<std::string>& expressions);
/// Matches any text in which none of these occurs.
std::string text_without(const std::vector<std::string>& words);
/// `most` is -1 for no limit.
std::string counts(int64_t least, int64_t most);
std::string repeated(const std::string& expression, int64_t least, int64_t most);

class Rules {
 public:
  /// In a body, it stands for the name of its own rule. No literal holds it.
  static constexpr char kItself = '\1';

  /// Returns the rule's name. Equal bodies share a rule. `unrolled` is what they cost beyond their own length.
  std::string add(const std::string& body, int64_t unrolled = 0);
  /// For a rule that others refer to before its body is known.
  std::string reserve() { return ".r" + std::to_string(count_++); }
  void define(const std::string& name, const std::string& body, int64_t unrolled = 0);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] int64_t size() const { return size_; }

 private:
  std::string text_;
  std::map<std::string, std::string> names_;  // by body
  int64_t count_ = 0;
  int64_t size_ = 0;
};

}  // namespace bitmill::grammar
