// A response's body that is written only as fast as the client takes it, so that a large one neither fills memory nor
// holds up the others.
#pragma once

#include <deque>
#include <functional>
#include <string>

namespace bitmill::server {

class Pieces {
 public:
  Pieces() = default;
  Pieces(std::string text) { add(std::move(text)); }

  void add(std::string text) {
    add_later([text = std::move(text)]() mutable { return std::move(text); });
  }
  void add_later(std::function<std::string()> write) { writers_.push_back(std::move(write)); }
  [[nodiscard]] bool empty() const { return writers_.empty(); }

  /// The next pieces, until they make up this many bytes.
  std::string take(size_t bytes = std::string::npos) {
    std::string text;
    for (; !empty() && text.size() < bytes; writers_.pop_front()) text += writers_.front()();
    return text;
  }

 private:
  std::deque<std::function<std::string()>> writers_;
};

}  // namespace bitmill::server
