// The connection between rank 0 and another rank. It carries calls and heartbeats; tensors go by NCCL.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "shards/health.h"
#include "shards/message.h"
#include "shards/socket.h"

namespace bitmill::shards {

/// A thread of its own reads, sends heartbeats, reports a peer that is gone or silent to `health`, and passes on to the
/// peer whatever failure `health` learns of.
class Link {
 public:
  /// `peer` is negative until `name_peer`. The heartbeats carry the progress of the rank `own`, if one is given.
  Link(Socket socket, int peer, Health& health, const Patience& patience, int own = -1);
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  void name_peer(int rank) { peer_ = rank; }

  // These throw the group's failure.
  void send(const Message& message);
  /// Waits for as long as the peer is alive.
  Message receive();
  Message receive(Topic expected);

 private:
  void watch();
  /// False once nothing more will come.
  bool read_some();
  [[nodiscard]] Message heartbeat() const;
  void send_if_free(const Message& message);
  void report(std::string_view what_peer_did);

  Socket socket_;
  std::atomic<int> peer_;
  int own_;
  Health& health_;
  Patience patience_;
  std::mutex sending_;
  std::string unread_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Message> received_;
  bool ended_ = false;  // the thread has
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace bitmill::shards
