#include "server/dialects/response_store.h"

namespace bitmill::server {

int64_t ResponseStore::bytes_of(const std::vector<Message>& messages) {
  constexpr size_t kBookkeeping = 512;
  size_t bytes = kBookkeeping + messages.capacity() * sizeof(Message);
  for (const Message& message : messages) {
    bytes += message.content.size() + message.reasoning.size() + message.tool_call_id.size();
    for (const Image& image : message.images) bytes += sizeof(Image) + image.file.size();
    for (const ToolCall& call : message.tool_calls) {
      bytes += sizeof(ToolCall) + call.name.size() + call.arguments.size() + call.id.size();
    }
  }
  return static_cast<int64_t>(bytes);
}

void ResponseStore::add(const std::string& client, const std::string& id, std::vector<Message> messages) {
  const int64_t bytes = bytes_of(messages);
  const std::scoped_lock lock(mutex_);
  histories_[{client, id}] = std::make_shared<const std::vector<Message>>(std::move(messages));
  sizes_.emplace_back(Key{client, id}, bytes);
  for (bytes_ += bytes; bytes_ > kMaxBytes; sizes_.pop_front()) {
    histories_.erase(sizes_.front().first);
    bytes_ -= sizes_.front().second;
  }
}

ResponseStore::History ResponseStore::find(const std::string& client, const std::string& id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = histories_.find({client, id});
  return found != histories_.end() ? found->second : nullptr;
}

}  // namespace bitmill::server
