#include "server/dialects/response_store.h"

#include <algorithm>
#include <iterator>

namespace bitmill::server {
namespace {

constexpr int64_t kBookkeeping = 512;  // bytes of an entry

}  // namespace

int64_t ResponseStore::bytes_of(const std::vector<Message>& messages) {
  size_t bytes = messages.capacity() * sizeof(Message);
  for (const Message& message : messages) {
    bytes += message.content.size() + message.reasoning.size() + message.tool_call_id.size();
    for (const Image& image : message.images) bytes += sizeof(Image) + image.file.size();
    for (const ToolCall& call : message.tool_calls) {
      bytes += sizeof(ToolCall) + call.name.size() + call.arguments.size() + call.id.size();
    }
  }
  return static_cast<int64_t>(bytes);
}

void ResponseStore::add_history(const std::string& client, const std::string& id, const std::string& previous,
                                std::vector<Message> messages) {
  if (bytes_of(messages) > kMaxBytes) return;  // it would push all others out, and then itself
  const std::scoped_lock lock(mutex_);
  Entry entry{.key = {client, id}, .length = messages.size(), .previous = find({client, previous}, /*is_item=*/false)};
  if (entry.previous) messages.erase(messages.begin(), messages.begin() + (*entry.previous)->length);
  messages.shrink_to_fit();
  entry.bytes = kBookkeeping + bytes_of(messages);
  entry.messages = std::make_shared<const std::vector<Message>>(std::move(messages));
  add(std::move(entry));
}

void ResponseStore::add_item(const std::string& client, const std::string& id, std::string json) {
  const std::scoped_lock lock(mutex_);
  add({.key = {client, id}, .bytes = kBookkeeping + std::ssize(json), .item = std::move(json)});
}

std::optional<std::vector<Message>> ResponseStore::find_history(const std::string& client, const std::string& id) {
  std::vector<Messages> parts;
  std::unique_lock lock(mutex_);
  for (auto place = find({client, id}, /*is_item=*/false); place; place = (*place)->previous) {
    parts.push_back((*place)->messages);
  }
  lock.unlock();
  if (parts.empty()) return std::nullopt;
  std::ranges::reverse(parts);
  std::vector<Message> messages;
  for (const Messages& part : parts) std::ranges::copy(*part, std::back_inserter(messages));
  return messages;
}

std::optional<std::string> ResponseStore::find_item(const std::string& client, const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Place> place = find({client, id}, /*is_item=*/true);
  return place ? std::optional((*place)->item) : std::nullopt;
}

std::optional<ResponseStore::Place> ResponseStore::find(const Key& key, bool is_item) {
  const auto found = places_.find(key);
  if (found == places_.end() || (found->second->messages == nullptr) != is_item) return std::nullopt;
  touch(found->second);
  return found->second;
}

/// Those that it goes on from count as used after it, so none of them is dropped before it is.
void ResponseStore::touch(Place place) {
  for (std::optional<Place> next = place; next; next = (*next)->previous) {
    entries_.splice(entries_.end(), entries_, *next);
  }
}

void ResponseStore::add(Entry entry) {
  const auto place = entries_.insert(entries_.end(), std::move(entry));
  places_[place->key] = place;
  touch(place);
  for (bytes_ += place->bytes; bytes_ > kMaxBytes; entries_.pop_front()) {
    places_.erase(entries_.front().key);
    bytes_ -= entries_.front().bytes;
  }
}

}  // namespace bitmill::server
