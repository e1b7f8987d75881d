// Marks are kept as sorted ranges of bytes.
#include "text/marked_text.h"

#include <algorithm>

namespace bitmill {

MarkedText::MarkedText(std::string text, bool marked) : text_(std::move(text)) {
  if (marked) mark(0, text_.size());
}

bool MarkedText::marked(size_t begin, size_t end) const {
  const auto first = first_mark_after(begin);
  return first != marks_.end() && first->begin < end;
}

void MarkedText::append(std::string_view text, bool marked) {
  if (marked) mark(size(), size() + text.size());
  text_ += text;
}

void MarkedText::append(const MarkedText& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return;
  for (auto it = other.first_mark_after(begin); it != other.marks_.end() && it->begin < end; ++it) {
    mark(size() + std::max(it->begin, begin) - begin, size() + std::min(it->end, end) - begin);
  }
  text_.append(other.text_, begin, end - begin);
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  MarkedText part;
  part.append(*this, begin, end);
  return part;
}

void MarkedText::mark(size_t begin, size_t end) {
  if (begin == end) return;
  if (!marks_.empty() && marks_.back().end == begin) {
    marks_.back().end = end;
  } else {
    marks_.push_back({begin, end});
  }
}

std::vector<MarkedText::Mark>::const_iterator MarkedText::first_mark_after(size_t offset) const {
  return std::ranges::upper_bound(marks_, offset, {}, &Mark::end);
}

}  // namespace bitmill
