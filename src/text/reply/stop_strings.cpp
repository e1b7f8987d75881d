#include "text/reply/stop_strings.h"

#include <algorithm>
#include <utility>

namespace bitmill {

size_t partial_match(std::string_view text, std::string_view word) {
  if (word.empty()) return 0;
  size_t length = std::min(text.size(), word.size() - 1);
  while (length > 0 && !text.ends_with(word.substr(0, length))) --length;
  return length;
}

std::string StopStrings::push(std::string_view piece) {
  if (matched_ != nullptr) return {};
  held_ += piece;
  std::pair first(std::string::npos, std::string::npos);  // its end, then its start
  size_t kept = 0;
  for (const std::string& stop : stops_) {
    if (const size_t at = held_.find(stop); at != std::string::npos && std::pair(at + stop.size(), at) < first) {
      first = {at + stop.size(), at};
      matched_ = &stop;
    }
    kept = std::max(kept, partial_match(held_, stop));
  }
  std::string text = held_.substr(0, matched_ != nullptr ? first.second : held_.size() - kept);
  held_.erase(0, matched_ != nullptr ? held_.size() : text.size());
  return text;
}

std::string StopStrings::finish() { return std::exchange(held_, {}); }

}  // namespace bitmill
