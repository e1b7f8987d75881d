// A request's bias and penalties, as the list of changes that they make to a row of logits.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "engine/request.h"

namespace bitmill {

class LogitRules {
 public:
  explicit LogitRules(const Request& request);

  /// If so, a step cannot be queued before the host has seen the last one's token.
  [[nodiscard]] bool follow_answer() const { return penalties_.any(); }
  /// One for each token that a rule touches.
  [[nodiscard]] const std::vector<LogitChange>& changes() const { return changes_; }
  void add_to_answer(int32_t token);

 private:
  struct Entry {
    size_t index = 0;
    float bias = 0;
    int32_t count = 0;  // in the answer
  };

  Entry& entry_of(int32_t token);

  Penalties penalties_;
  std::unordered_map<int32_t, Entry> entries_;
  std::vector<LogitChange> changes_;
};

}  // namespace bitmill
