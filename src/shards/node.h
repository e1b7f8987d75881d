// The ranks of one process, one for each of its devices, and their links. Node 0 has rank 0.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "bitmill/model.h"
#include "shards/shard.h"

namespace bitmill::shards {

/// No call into the driver returns from a card that hangs, not even one that frees memory, so the error could never
/// reach a caller. This writes it to standard error, and exits with 1.
void end_process(const std::string& failure);

struct NodeOptions {
  Nodes nodes;
  bool deterministic = false;
  Patience patience;
  /// Called once, on a thread of its own, if the group has failed and a card of this node still does not move.
  std::function<void(const std::string& failure)> on_hung_card = end_process;
};

/// Throws unless these can be the devices of one node of a group.
void check_devices(std::span<const std::unique_ptr<Device>> devices);

class Node {
 public:
  /// Meets the other nodes, and agrees with them on a layout. The devices must outlive it.
  Node(std::span<const std::unique_ptr<Device>> devices, const Checkpoint& checkpoint, const Network& network,
       const NodeOptions& options);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Health& health() { return health_; }
  [[nodiscard]] Shard& first_shard() { return *shards_[0]; }
  /// Of node 0: to each rank but 0, in order.
  [[nodiscard]] std::span<const std::unique_ptr<Link>> others() const { return others_; }

  /// Gives each of its ranks its parts. The network's weights become stand-ins on `device`, which gets the vectors.
  void load(Network& network, const Checkpoint& checkpoint, Device& device, LoadOptions options);
  /// Of any node but 0, once loaded: obeys rank 0 until that ends.
  void follow();

 private:
  void lead(const Checkpoint& checkpoint, const Network& network, const NodeOptions& options);
  void call(const Checkpoint& checkpoint, const Network& network, const NodeOptions& options);
  void join(const std::string& group, const Patience& patience);
  void start_serving();
  void watch(const NodeOptions& options, int first, int count);
  void stop();

  int ranks_;
  Layout layout_;
  Health health_;
  std::vector<std::unique_ptr<Link>> others_;
  std::vector<std::unique_ptr<Link>> to_rank_0_;  // for each shard; null for rank 0 itself
  std::vector<std::unique_ptr<Shard>> shards_;
  std::vector<std::thread> servers_;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> stopped_ = false;
  std::thread watcher_;
};

}  // namespace bitmill::shards
