// Ends a text that arrives in pieces before its first stop string.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace bitmill {

/// The length of the longest end of `text` that `word` starts with, short of the whole word.
size_t partial_match(std::string_view text, std::string_view word);

/// The first stop string is the one that ends first, and of several the longest. So how the text is split changes
/// nothing.
class StopStrings {
 public:
  /// The strings are not empty, and outlive this.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// The text that is now known to come before any stop string.
  std::string push(std::string_view piece);
  /// What was held back because it might have begun one.
  std::string finish();
  /// The string that has ended the text, or null.
  [[nodiscard]] const std::string* matched() const { return matched_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  const std::string* matched_ = nullptr;
};

}  // namespace bitmill
