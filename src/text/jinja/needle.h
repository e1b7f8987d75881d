// What a template looks for in a string. Where it looks for a marker, only a real one is found: `'</think>' in content`
// is false for a user's message that merely spells it.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "text/marked_text.h"

namespace bitmill::jinja {

class Needle {
 public:
  explicit Needle(const MarkedText& part);

  [[nodiscard]] size_t size() const { return text_.size(); }
  /// Whether it stands at `offset`, which may lie anywhere.
  [[nodiscard]] bool is_at(const MarkedText& text, size_t offset) const;
  /// `npos` if it is absent.
  [[nodiscard]] size_t find_in(const MarkedText& text, size_t offset = 0) const;
  /// For searching a text whose characters have been reversed. `text` is the part, reversed likewise.
  [[nodiscard]] Needle mirrored(std::string text) const;

 private:
  std::string text_;
  std::vector<std::pair<size_t, size_t>> markers_;  // ranges of its bytes
};

}  // namespace bitmill::jinja
