#include "text/jinja/needle.h"

#include <algorithm>

#include "text/jinja/deadline.h"
#include "text/jinja/strings.h"
#include "text/markers.h"

namespace bitmill::jinja {

Needle::Needle(const MarkedText& part) : text_(part.str()) {
  for (size_t at = 0; at < size(); ++at) {
    const size_t length = text::marker_length(std::string_view(text_).substr(at));
    if (length > 0 && !part.marked(at, at + length)) markers_.emplace_back(at, at + length);
  }
}

bool Needle::is_at(const MarkedText& text, size_t offset) const {
  if (offset > text.size() || !std::string_view(text.str()).substr(offset).starts_with(text_)) return false;
  return std::ranges::none_of(
      markers_, [&](const auto& marker) { return text.marked(offset + marker.first, offset + marker.second); });
}

size_t Needle::find_in(const MarkedText& text, size_t offset) const {
  while ((offset = find_text(text.str(), text_, offset)) != std::string::npos && !is_at(text, offset)) {
    Deadline::check();
    ++offset;
  }
  return offset;
}

Needle Needle::mirrored(std::string text) const {
  Needle mirror = *this;
  mirror.text_ = std::move(text);
  for (auto& marker : mirror.markers_) marker = {size() - marker.second, size() - marker.first};
  return mirror;
}

}  // namespace bitmill::jinja
