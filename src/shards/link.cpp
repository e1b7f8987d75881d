#include "shards/link.h"

#include <poll.h>

#include <array>

namespace bitmill::shards {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kHeaderBytes = sizeof(Topic) + sizeof(uint64_t);
constexpr size_t kLongestFailure = 1000;

std::string framed(const Message& message) { return Message().put(message.topic()).put_text(message.bytes()).bytes(); }

}  // namespace

Link::Link(Socket socket, int peer, Health& health, const Patience& patience, int own)
    : socket_(std::move(socket)), peer_(peer), own_(own), health_(health), patience_(patience), thread_([this] {
        watch();
      }) {}

Link::~Link() {
  closing_ = true;
  thread_.join();
}

void Link::report(std::string_view what_peer_did) {
  const int peer = peer_;
  health_.report(fmt::format("{} {}", peer < 0 ? "a rank" : fmt::format("rank {}", peer), what_peer_did));
}

void Link::send(const Message& message) {
  health_.check();
  std::unique_lock sending(sending_);
  if (socket_.send(framed(message))) return;
  sending.unlock();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_; });  // for the peer's last words
  report("has left");
  health_.check();
}

Message Link::receive() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !received_.empty() || ended_; });
  if (received_.empty()) report("has left");
  health_.check();
  Message message = std::move(received_.front());
  received_.pop_front();
  return message;
}

Message Link::receive(Topic expected) {
  Message message = receive();
  if (message.topic() == expected) return message;
  report(message.topic() == Topic::goodbye ? "has left" : "is out of step");
  health_.check();
  return message;
}

Message Link::heartbeat() const {
  const std::map<int, Progress> all = health_.progress();
  return all.contains(own_) ? Message(Topic::heartbeat).put(all.at(own_)) : Message(Topic::heartbeat);
}

// A sender that holds the lock, or a full buffer, shows the peer as much as a heartbeat would.
void Link::send_if_free(const Message& message) {
  const std::unique_lock sending(sending_, std::try_to_lock);
  pollfd wanted{socket_.get(), POLLOUT, 0};
  if (sending && poll(&wanted, 1, 0) == 1) socket_.send(framed(message));
}

void Link::watch() {
  std::chrono::milliseconds silent{};
  Clock::time_point spoke;
  bool is_open = true;
  while (is_open && !closing_ && !health_.failure()) {
    pollfd wanted{socket_.get(), POLLIN, 0};
    if (poll(&wanted, 1, kPollTime.count()) == 1) {
      is_open = read_some();
      silent = {};
    } else {
      silent += kPollTime;
    }
    if (silent > patience_.silence) report(fmt::format("has not answered for {:g} s", seconds(patience_.silence)));
    if (is_open && Clock::now() - spoke > patience_.pulse()) {
      send_if_free(heartbeat());
      spoke = Clock::now();
    }
  }
  const std::optional<std::string> failure = health_.failure();
  send_if_free(failure ? Message(Topic::failure, failure->substr(0, kLongestFailure)) : Message(Topic::goodbye));
  shutdown(socket_.get(), SHUT_RDWR);  // which ends a `send` that waits
  const std::scoped_lock lock(mutex_);
  ended_ = true;
  changed_.notify_all();
}

bool Link::read_some() {
  std::array<char, 1 << 16> buffer;
  const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && errno == EINTR) return true;
  if (count <= 0) {
    report("has died, or its connection is broken");
    return false;
  }
  unread_.append(buffer.data(), count);
  while (unread_.size() >= kHeaderBytes) {
    Message header(Topic::heartbeat, unread_.substr(0, kHeaderBytes));
    const auto topic = header.take<Topic>();
    const auto bytes = header.take<uint64_t>();
    if (unread_.size() - kHeaderBytes < bytes) break;
    Message message(topic, unread_.substr(kHeaderBytes, bytes));
    unread_.erase(0, kHeaderBytes + bytes);
    if (topic == Topic::heartbeat) {
      if (const int peer = peer_; peer >= 0 && bytes == sizeof(Progress)) health_.note(peer, message.take<Progress>());
      continue;
    }
    if (topic == Topic::failure) {
      health_.report(message.bytes());
      return false;
    }
    const std::scoped_lock lock(mutex_);
    received_.push_back(std::move(message));
    changed_.notify_all();
    if (topic == Topic::goodbye) return false;
  }
  return true;
}

}  // namespace bitmill::shards
