// The conversations that `previous_response_id` goes on from, and the items that an `item_reference` names. They live
// in memory, and those that were used longest ago make room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "bitmill/conversation.h"

namespace bitmill::server {

/// For any thread. A client finds only its own.
class ResponseStore {
 public:
  static constexpr int64_t kMaxBytes = 128 << 20;

  static int64_t bytes_of(const std::vector<Message>& messages);
  /// The messages start with those of the response `previous`, unless that is empty.
  void add_history(const std::string& client, const std::string& id, const std::string& previous,
                   std::vector<Message> messages);
  void add_item(const std::string& client, const std::string& id, std::string json);
  std::optional<std::vector<Message>> find_history(const std::string& client, const std::string& id);
  std::optional<std::string> find_item(const std::string& client, const std::string& id);

 private:
  using Key = std::pair<std::string, std::string>;
  using Messages = std::shared_ptr<const std::vector<Message>>;
  struct Entry;
  using Place = std::list<Entry>::iterator;

  /// A response holds only what it adds to the previous one, so a conversation's memory is linear in its length.
  struct Entry {
    Key key;
    int64_t bytes = 0;
    std::string item;
    Messages messages;  // null for an item
    size_t length = 0;  // of the whole conversation
    std::optional<Place> previous;
  };

  // The caller holds the mutex.
  std::optional<Place> find(const Key& key, bool is_item);
  void touch(Place place);
  void add(Entry entry);

  std::mutex mutex_;
  std::list<Entry> entries_;  // the next to go is first
  std::map<Key, Place> places_;
  int64_t bytes_ = 0;
};

}  // namespace bitmill::server
