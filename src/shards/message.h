// What ranks tell each other. Rank 0 runs the engine, and sends the others its calls to the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/error.h"

namespace bitmill::shards {

enum class Topic : uint32_t {
  // Of a link itself.
  heartbeat,  // to rank 0, with the sender's `Progress`
  failure,    // its text
  goodbye,
  // At the start.
  hello,  // a rank's number, card and model
  start,  // how the model is split, and the NCCL group
  // Calls. An address is rank 0's, and stands for the same place in the buffer that mirrors it.
  allocate,
  free,
  upload,
  copy,
  compile,
  run_program,
  drop_program,
  run,
  synchronize,  // answered in kind, with the rank's memory
  values,       // of a sum over devices that are simulated
};

/// Numbers travel as they lie in memory: `hello` shows that all ranks run the same build.
class Message {
 public:
  explicit Message(Topic topic = Topic::heartbeat, std::string bytes = {}) : topic_(topic), bytes_(std::move(bytes)) {}

  [[nodiscard]] Topic topic() const { return topic_; }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }
  [[nodiscard]] bool is_read() const { return read_ == bytes_.size(); }

  template <class T>
  Message& put(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    return *this;
  }
  Message& put_text(std::string_view text) {
    put<uint64_t>(text.size());
    bytes_ += text;
    return *this;
  }

  template <class T>
  T take() {
    static_assert(std::is_trivially_copyable_v<T>);
    T value{};
    std::memcpy(static_cast<void*>(&value), next(sizeof(T)).data(), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    return value;
  }
  /// It lasts as long as the message.
  std::string_view take_text() { return next(take<uint64_t>()); }

 private:
  std::string_view next(size_t count) {
    if (count > bytes_.size() - read_) fail(ErrorKind::device, "a message from another rank is cut short");
    read_ += count;
    return std::string_view(bytes_).substr(read_ - count, count);
  }

  Topic topic_;
  std::string bytes_;
  size_t read_ = 0;
};

}  // namespace bitmill::shards
