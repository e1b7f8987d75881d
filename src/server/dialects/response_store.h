// The conversations that `previous_response_id` goes on from. They live in memory, and the oldest make room.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "bitmill/conversation.h"

namespace bitmill::server {

/// For any thread.
class ResponseStore {
 public:
  using History = std::shared_ptr<const std::vector<Message>>;
  static constexpr int64_t kMaxBytes = 128 << 20;

  static int64_t bytes_of(const std::vector<Message>& messages);
  void add(const std::string& client, const std::string& id, std::vector<Message> messages);
  /// Null if it is unknown, or another client's.
  [[nodiscard]] History find(const std::string& client, const std::string& id) const;

 private:
  using Key = std::pair<std::string, std::string>;

  mutable std::mutex mutex_;
  std::map<Key, History> histories_;
  std::deque<std::pair<Key, int64_t>> sizes_;  // oldest first
  int64_t bytes_ = 0;
};

}  // namespace bitmill::server
