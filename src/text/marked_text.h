// Text that remembers which of its bytes came from a chat request, so that they never become control tokens.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill {

class MarkedText {
 public:
  /// Text with no mark: a template's own.
  MarkedText() = default;
  explicit MarkedText(std::string text) : text_(std::move(text)) {}
  /// Text that is marked from end to end, or not at all.
  MarkedText(std::string text, bool marked);

  [[nodiscard]] const std::string& str() const { return text_; }
  [[nodiscard]] size_t size() const { return text_.size(); }
  [[nodiscard]] bool has_marks() const { return !marks_.empty(); }
  /// Whether any byte of [begin, end) is marked.
  [[nodiscard]] bool marked(size_t begin, size_t end) const;

  void append(std::string_view text, bool marked = false);
  /// Appends the bytes [begin, end) of another text, with their marks.
  void append(const MarkedText& other, size_t begin = 0, size_t end = std::string::npos);
  [[nodiscard]] MarkedText slice(size_t begin, size_t end = std::string::npos) const;

 private:
  struct Mark {
    size_t begin;
    size_t end;
  };
  void mark(size_t begin, size_t end);
  [[nodiscard]] std::vector<Mark>::const_iterator first_mark_after(size_t offset) const;

  std::string text_;
  std::vector<Mark> marks_;  // in order, apart and not empty
};

}  // namespace bitmill
