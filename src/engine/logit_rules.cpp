#include "engine/logit_rules.h"

namespace bitmill {

LogitRules::LogitRules(const Request& request) : penalties_(request.penalties) {
  for (const auto& [token, bias] : request.logit_bias) {
    Entry& entry = entry_of(token);
    entry.bias += bias;
    changes_[entry.index].addend = entry.bias;
  }
  if (penalties_.repetition == 1) return;
  for (const int32_t token : request.prompt) {
    const size_t index = entry_of(token).index;
    changes_[index].penalty = penalties_.repetition;
  }
}

void LogitRules::add_to_answer(int32_t token) {
  if (!follow_answer()) return;
  Entry& entry = entry_of(token);
  const float taken = penalties_.frequency * static_cast<float>(++entry.count) + penalties_.presence;
  changes_[entry.index] = {token, penalties_.repetition, entry.bias - taken};
}

LogitRules::Entry& LogitRules::entry_of(int32_t token) {
  const auto [place, is_new] = entries_.try_emplace(token, Entry{.index = changes_.size()});
  if (is_new) changes_.push_back({.token = token});
  return place->second;
}

}  // namespace bitmill
