// A ban is a clear bit of the mask, never a logit of minus infinity, so that such a logit is always the model's fault.
#include "engine/logit_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace bitmill {

bool allows(std::span<const uint32_t> mask, int32_t token) {
  return mask.empty() || (token / 32 < std::ssize(mask) && (mask[token / 32] >> token % 32 & 1U) != 0);
}

bool allows_any(std::span<const uint32_t> mask) {
  return mask.empty() || std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
}

LogitRules::LogitRules(const Request& request)
    : penalties_(request.penalties),
      rules_(request.rules),
      end_tokens_(request.end_tokens),
      constraint_(request.constraint),
      text_(request.prompt) {
  for (const auto& [tokens, bias] : std::exchange(rules_.sequence_bias, {})) sequences_[tokens] = bias;
  for (const std::vector<int32_t>& word : std::exchange(rules_.bad_words, {})) {
    if (word.size() == 1 && std::ranges::count(end_tokens_, word[0]) > 0) continue;
    sequences_[word] = -std::numeric_limits<float>::infinity();
  }
  for (const auto& [tokens, bias] : sequences_) {
    if (std::isfinite(bias)) entry_of(tokens.back());
  }
  for (const auto& [token, bias] : request.logit_bias) entry_of(token).bias += bias;
  const int64_t size = std::ssize(text_);
  for (int64_t place = size - std::min(size, penalties_.window); place < size; ++place) tally(place, 1);
  for (const auto& [token, entry] : entries_) update(entry);
}

bool LogitRules::any() const {
  return constraint_ || penalties_.any() || !changes_.empty() || !sequences_.empty() || rules_.min_tokens > 0 ||
         rules_.no_repeat_ngram_size > 0 || !rules_.suppress_tokens.empty() || !rules_.begin_suppress_tokens.empty();
}

void LogitRules::push(int32_t token) {
  text_.push_back(token);
  ++answered_;
  if (constraint_) constraint_->accept(token);
  tally_last(1);
}

void LogitRules::pop(int64_t count) {
  if (constraint_ && count > 0) constraint_->roll_back(count);
  for (; count > 0; --count, --answered_, text_.pop_back()) tally_last(-1);
}

std::span<const uint32_t> LogitRules::apply(Draws& draws) const {
  const std::vector<int32_t> banned = find_banned(draws.change(changes_));
  if (banned.empty() && !constraint_) return {};
  const std::span<uint32_t> mask = draws.mask();
  if (constraint_) constraint_->fill_mask(mask);
  mask.back() &= UINT32_MAX >> (mask.size() * 32 - draws.candidates);
  std::vector<int32_t> cleared;
  for (const int32_t token : banned) {
    if (token < 0 || !allows(mask, token)) continue;
    mask[token / 32] ^= 1U << token % 32;
    cleared.push_back(token);
  }
  if (constraint_ && !allows_any(mask)) {
    for (const int32_t token : cleared) mask[token / 32] ^= 1U << token % 32;
  }
  return mask;
}

bool LogitRules::leads_to(std::span<const int32_t> sequence) const {
  return sequence.size() - 1 <= text_.size() && std::equal(sequence.rbegin() + 1, sequence.rend(), text_.rbegin());
}

std::vector<int32_t> LogitRules::find_banned(std::span<LogitChange> changes) const {
  std::vector<int32_t> banned = rules_.suppress_tokens;
  const auto ban = [&](const std::vector<int32_t>& more) { banned.insert(banned.end(), more.begin(), more.end()); };
  if (answered_ == 0) ban(rules_.begin_suppress_tokens);
  if (answered_ < rules_.min_tokens) ban(end_tokens_);
  for (const auto& [tokens, bias] : sequences_) {
    if (!leads_to(tokens)) continue;
    if (std::isfinite(bias)) {
      changes[entries_.at(tokens.back()).index].bias += bias;
    } else {
      banned.push_back(tokens.back());
    }
  }
  const int64_t size = rules_.no_repeat_ngram_size;
  for (int64_t first = 0; size > 0 && first + size <= std::ssize(text_); ++first) {
    if (leads_to(std::span(text_).subspan(first, size))) banned.push_back(text_[first + size - 1]);
  }
  return banned;
}

LogitRules::Entry& LogitRules::entry_of(int32_t token) {
  const auto [place, is_new] = entries_.try_emplace(token, Entry{.index = changes_.size()});
  if (is_new) changes_.push_back({.token = token});
  return place->second;
}

void LogitRules::tally(int64_t place, int32_t change) {
  const bool in_prompt = place < std::ssize(text_) - answered_;
  if (place < 0 || !(in_prompt ? penalties_.repetition != 1 : penalties_.any())) return;
  Entry& entry = entry_of(text_[place]);
  (in_prompt ? entry.in_prompt : entry.in_answer) += change;
  update(entry);
}

void LogitRules::tally_last(int32_t change) {
  const int64_t last = std::ssize(text_) - 1;
  tally(last, change);
  tally(last - penalties_.window, -change);
}

void LogitRules::update(const Entry& entry) {
  LogitChange& change = changes_[entry.index];
  const float taken = penalties_.frequency * static_cast<float>(entry.in_answer) + penalties_.presence;
  change.penalty = entry.in_prompt + entry.in_answer > 0 ? penalties_.repetition : 1;
  change.addend = entry.in_answer > 0 ? entry.bias - taken : entry.bias;
}

}  // namespace bitmill
