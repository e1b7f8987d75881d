#include "text/chat_images.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <set>
#include <utility>

#include "base/error.h"

namespace bitmill::text {

using jinja::Value;

ImageTags::ImageTags(std::vector<Message>& messages, std::string_view placeholder) : placeholder_(placeholder) {
  if (std::ranges::all_of(messages, [](const Message& message) { return message.images.empty(); })) return;
  std::random_device random;
  // Letters and digits pass through every filter and escape.
  text_tag_ = fmt::format("zq8{:016x}t", std::uniform_int_distribution<uint64_t>()(random));
  part_tag_ = text_tag_ + "p";
  for (Message& message : messages) {
    const std::string text = std::exchange(message.content, {});
    size_t done = 0;
    for (const Image& image : std::exchange(message.images, {})) {
      if (image.offset < done || image.offset > text.size()) {
        fail(ErrorKind::invalid_argument, "the offset of image {} is out of order, or beyond its message's text",
             count_ + 1);
      }
      const bool is_part = message.role == "user" && !placeholder.empty();
      message.content.append(text, done, image.offset - done)
          .append(is_part ? part_tag_ : fmt::format("{}{}x", text_tag_, count_));
      if (is_part) as_parts_.push_back(count_);
      done = image.offset;
      ++count_;
    }
    message.content.append(text, done);
  }
}

bool ImageTags::has_parts(std::string_view content) const {
  return !as_parts_.empty() && content.find(part_tag_) != std::string_view::npos;
}

Value ImageTags::parts(const MarkedText& content) const {
  jinja::Items items;
  const auto add_text = [&](size_t begin, size_t end) {
    items.push_back(Value::dict({{"type", "text"}, {"text", content.slice(begin, end)}}));
  };
  size_t done = 0;
  while (has_parts(std::string_view(content.str()).substr(done))) {
    const size_t tag = content.str().find(part_tag_, done);
    if (tag > done) add_text(done, tag);
    items.push_back(Value::dict({{"type", "image"}}));
    done = tag + part_tag_.size();
  }
  if (done < content.size() || items.empty()) add_text(done, content.size());
  return Value::list(std::move(items));
}

std::vector<ImagePlace> ImageTags::places_in(const MarkedText& prompt) const {
  std::vector<ImagePlace> places;
  if (count_ == 0) return places;
  const std::string& text = prompt.str();
  constexpr size_t kNone = std::string::npos;
  for (size_t at = as_parts_.empty() ? kNone : text.find(placeholder_); at != kNone;
       at = text.find(placeholder_, at + 1)) {
    if (prompt.marked(at, at + placeholder_.size())) continue;  // somebody's text that looks like it
    places.push_back(
        {places.size() < as_parts_.size() ? as_parts_[places.size()] : count_, at, at + placeholder_.size()});
  }
  for (size_t at = text.find(text_tag_); at != kNone; at = text.find(text_tag_, at + 1)) {
    ImagePlace& place = places.emplace_back(ImagePlace{count_, at});
    place.end =
        std::from_chars(&text[at + text_tag_.size()], text.data() + text.size(), place.image).ptr + 1 - text.data();
  }
  std::set<size_t> found;
  for (const ImagePlace& place : places) found.insert(place.image);
  if (places.size() != count_ || found.size() != count_ || *found.rbegin() >= count_) {
    fail(ErrorKind::invalid_argument, "the chat template does not put each of the {} images into the prompt once",
         count_);
  }
  std::ranges::sort(places, {}, &ImagePlace::begin);
  return places;
}

}  // namespace bitmill::text
