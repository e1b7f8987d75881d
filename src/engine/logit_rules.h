// A request's biases, penalties, bans and constraint, as the changes and the mask that they give a row of logits.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/draws.h"
#include "engine/request.h"

namespace bitmill {

/// Follows the answer as it grows.
class LogitRules {
 public:
  explicit LogitRules(const Request& request);

  [[nodiscard]] bool any() const;
  /// Applies them to the last row of `draws`, which draws the next token. Returns that row's mask, if it has one.
  std::span<const uint32_t> apply(Draws& draws) const;
  void push(int32_t token);
  /// Undoes that many calls of `push`.
  void pop(int64_t count);

 private:
  struct Entry {
    size_t index = 0;  // in `changes_`
    float bias = 0;
    int32_t in_prompt = 0;  // times, within the penalties' window
    int32_t in_answer = 0;
  };

  Entry& entry_of(int32_t token);
  /// Counts the token at that place of the text, if there is one and a penalty sees it.
  void tally(int64_t place, int32_t change);
  /// The last token, and the other way the one that it pushes out of the window.
  void tally_last(int32_t change);
  void update(const Entry& entry);
  /// Whether the text ends in all but the last of these.
  [[nodiscard]] bool leads_to(std::span<const int32_t> sequence) const;
  /// Also adds the sequences' finite biases.
  [[nodiscard]] std::vector<int32_t> find_banned(std::span<LogitChange> changes) const;

  Penalties penalties_;
  TokenRules rules_;  // but for the sequences
  std::map<std::vector<int32_t>, float> sequences_;
  std::vector<int32_t> end_tokens_;
  std::shared_ptr<TokenConstraint> constraint_;
  std::vector<int32_t> text_;
  int64_t answered_ = 0;
  std::unordered_map<int32_t, Entry> entries_;
  std::vector<LogitChange> changes_;  // one for each token that a bias or a penalty touches
};

/// An empty mask allows every token.
bool allows(std::span<const uint32_t> mask, int32_t token);
bool allows_any(std::span<const uint32_t> mask);

}  // namespace bitmill
