// Carries a conversation's images through its template. Each leaves a tag in its message's text, so that it stays in
// its place however the messages are rearranged. Tags are random, so no text can pass for one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat.h"
#include "text/jinja/value.h"

namespace bitmill::text {

class ImageTags {
 public:
  ImageTags() = default;
  /// Takes the images out of the messages. `placeholder` is what the template writes for a part of the type "image" in
  /// a user's message. If it is empty, and in any other message, the template gets the tag as text.
  ImageTags(std::vector<Message>& messages, std::string_view placeholder);

  /// Whether the template must get this content as a list of parts.
  [[nodiscard]] bool has_parts(std::string_view content) const;
  [[nodiscard]] jinja::Value parts(const MarkedText& content) const;
  /// In the order of the prompt. Throws `invalid_argument` unless it has each image once.
  [[nodiscard]] std::vector<ImagePlace> places_in(const MarkedText& prompt) const;

 private:
  std::string placeholder_;
  std::string part_tag_;
  std::string text_tag_;          // an image's index and an "x" follow
  std::vector<size_t> as_parts_;  // indexes; no rearranging changes the order of a user's messages
  size_t count_ = 0;
};

}  // namespace bitmill::text
