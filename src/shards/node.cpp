#include "shards/node.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>
#include <utility>

#include "base/digest.h"
#include "base/parallel.h"
#include "quant/encode.h"
#include "shards/meeting.h"
#include "shards/simulated_sum.h"
#include "shards/stalls.h"

namespace bitmill::shards {
namespace {

constexpr std::string_view kBuild = BITMILL_VERSION;

bool uses_nccl(const Device& device) { return device.name().starts_with("cuda"); }

/// Of the weights' names, formats and shapes, and of one row of each tensor, which tells fine-tunes apart.
std::string fingerprint(const Checkpoint& checkpoint, const Network& network) {
  Digest digest(Digest::Kind::sha256);
  for (const WeightInfo& weight : network.weights.list()) {
    digest.update(weight.name);
    for (const Matrix& part : weight.shapes.parts)
      digest.update(fmt::format("{} {} {}", part.format->name, part.rows, part.cols));
  }
  checkpoint.reading([&] {
    for (const StoredTensor& tensor : checkpoint.tensors()) {
      if (tensor.bytes == 0 || !tensor.refusal.empty()) continue;
      const auto [row, copy] = checkpoint.unpack(tensor.matrix.row_range(tensor.matrix.rows / 2, 1));
      digest.update({reinterpret_cast<const char*>(row.streams[0]), static_cast<size_t>(row.row_bytes(0))});
    }
  });
  return digest.hex();
}

std::string build() {
  return fmt::format("{} with {} ops of {} bytes", kBuild, std::variant_size_v<Op::variant>, sizeof(Op));
}

Message hello(const Shard& shard, int ranks, const std::string& model) {
  Message message(Topic::hello);
  message.put_text(build()).put(shard.rank()).put(ranks).put_text(model).put(uses_nccl(shard.device()));
  return message.put_text(shard.device().description()).put(shard.device().memory().free);
}

// NCCL listens on ports of its own. Unless the user has chosen, they are on the interface where the ranks met.
void keep_nccl_to(const std::string& interface) {
  if (!interface.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*overwrite=*/0);
}

std::pair<Socket, Socket> socket_pair() {
  std::array<int, 2> ends{-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
    fail(ErrorKind::device, "too many files are open to link the ranks");
  return {Socket(ends[0]), Socket(ends[1])};
}

}  // namespace

void end_process(const std::string& failure) {
  std::fprintf(stderr, "error: %s\n", failure.c_str());
  std::_Exit(1);
}

void check_devices(std::span<const std::unique_ptr<Device>> devices) {
  std::set<std::string> gpus;
  for (const auto& device : devices) {
    const std::string name = device->name();
    if (uses_nccl(*device) != uses_nccl(*devices[0]) ||
        !(uses_nccl(*device) || name.starts_with("sim") || name == "ref")) {
      fail(ErrorKind::unsupported,
           "a model is split over NVIDIA GPUs alone, or in tests over sim or ref, and not over {}; "
           "to use the CPU beside one GPU, name only the GPU",
           name);
    }
    if (uses_nccl(*device) && !gpus.insert(name).second) fail(ErrorKind::invalid_argument, "{} is named twice", name);
  }
}

Node::Node(std::span<const std::unique_ptr<Device>> devices, const Checkpoint& checkpoint, const Network& network,
           const NodeOptions& options)
    : ranks_(options.nodes.count * static_cast<int>(devices.size())), to_rank_0_(devices.size()) {
  const int first = options.nodes.rank * static_cast<int>(devices.size());
  for (const auto& device : devices)
    shards_.push_back(std::make_unique<Shard>(*device, first + static_cast<int>(shards_.size())));
  watcher_ =
      std::thread([this, options, first, count = static_cast<int>(devices.size())] { watch(options, first, count); });
  try {
    health_.guard(first, [&] { first == 0 ? lead(checkpoint, network, options) : call(checkpoint, network, options); });
  } catch (...) {
    stop();
    throw;
  }
}

Node::~Node() { stop(); }

void Node::stop() {
  leaving_ = true;
  others_.clear();  // which says goodbye, or passes the failure on
  for (std::thread& server : servers_) server.join();
  shards_.clear();  // under watch, since freeing waits for the cards
  stopped_ = true;
  watcher_.join();
}

// Node 0 judges all cards, and every node its own once the group has failed. This thread calls no device.
void Node::watch(const NodeOptions& options, int first, int count) {
  const Patience& patience = options.patience;
  Stalls stalls;
  for (std::chrono::milliseconds since_failure{}; !stopped_; std::this_thread::sleep_for(kPollTime)) {
    stalls.observe(health_.progress(), kPollTime);
    if (const std::vector<int> hung = stalls.hung(patience.stall); first == 0 && !leaving_ && !hung.empty()) {
      health_.report(fmt::format("the GPU of rank {} has made no progress for {:g} s",
                                 fmt::format("{}", fmt::join(hung, " and of rank ")), seconds(patience.stall)));
    }
    const std::optional<std::string> failure = health_.failure();
    if (failure) since_failure += kPollTime;
    for (int rank = first; since_failure > patience.unwinding && rank < first + count; ++rank) {
      if (stalls.still_for(rank) > patience.stall) return options.on_hung_card(*failure);
    }
  }
}

void Node::lead(const Checkpoint& checkpoint, const Network& network, const NodeOptions& options) {
  const int local = static_cast<int>(shards_.size());
  const std::string model = ranks_ > local ? fingerprint(checkpoint, network) : "";
  const auto add_link = [&](Socket socket) {
    others_.push_back(std::make_unique<Link>(std::move(socket), -1, health_, options.patience));
  };
  for (int rank = 1; rank < local; ++rank) {
    auto [near, far] = socket_pair();
    add_link(std::move(near));
    to_rank_0_[rank] = std::make_unique<Link>(std::move(far), 0, health_, options.patience);
    to_rank_0_[rank]->send(hello(*shards_[rank], ranks_, model));
  }
  std::string interface = "lo";
  if (ranks_ > local) {
    await_ranks(options.nodes, ranks_ - local, options.patience, health_, [&](Socket socket) {
      interface = interface_of(socket);
      add_link(std::move(socket));
    });
  }

  Device& own = shards_[0]->device();
  std::vector<std::string> cards(ranks_, own.description());
  std::vector<int64_t> free_bytes(ranks_, own.memory().free);
  std::vector<int> places;
  for (const auto& link : others_) {
    Message said = link->receive(Topic::hello);
    if (const std::string_view theirs = said.take_text(); theirs != build()) {
      fail(ErrorKind::device, "another rank runs bitmill {}, and this is {}", theirs, build());
    }
    const int rank = said.take<int>();
    if (said.take<int>() != ranks_ || rank < 1 || rank >= ranks_ || std::ranges::count(places, rank) > 0) {
      fail(ErrorKind::device,
           "the nodes disagree: each needs the same --nodes, as many devices, and a --node-rank of its own");
    }
    link->name_peer(rank);
    if (said.take_text() != model)
      fail(ErrorKind::device, "rank {} has another model than rank 0, or another --quantize", rank);
    if (said.take<bool>() != uses_nccl(own))
      fail(ErrorKind::device, "rank {} has another kind of device than rank 0", rank);
    cards[rank] = said.take_text();
    free_bytes[rank] = said.take<int64_t>();
    places.push_back(rank);
  }
  std::vector<std::unique_ptr<Link>> in_order(others_.size());
  for (size_t i = 0; i < places.size(); ++i) in_order[places[i] - 1] = std::move(others_[i]);
  others_ = std::move(in_order);

  if (const int64_t free = std::reduce(free_bytes.begin(), free_bytes.end()); network.weights.bytes() > free) {
    fail(ErrorKind::out_of_memory,
         "the weights need {}, but the {} devices have {} free; one GPU alone can use the host's memory too",
         memory_text(network.weights.bytes()), ranks_, memory_text(free));
  }
  layout_ = choose_layout(network, cards, free_bytes, options.deterministic);
  if (uses_nccl(own)) keep_nccl_to(interface);
  const std::string group = uses_nccl(own) ? card_of(own)->new_group() : "";
  Message start(Topic::start);
  start.put_text(group).put(layout_.by_layers);
  for (const int64_t bytes : free_bytes) start.put(bytes);
  for (int rank = local; rank < ranks_; ++rank) others_[rank - 1]->send(start);
  join(group, options.patience);
  start_serving();
}

void Node::call(const Checkpoint& checkpoint, const Network& network, const NodeOptions& options) {
  const std::string model = fingerprint(checkpoint, network);
  for (size_t i = 0; i < shards_.size(); ++i) {
    Socket socket = call_master(options.nodes, options.patience);
    if (uses_nccl(shards_[i]->device())) keep_nccl_to(interface_of(socket));
    to_rank_0_[i] = std::make_unique<Link>(std::move(socket), 0, health_, options.patience, shards_[i]->rank());
    to_rank_0_[i]->send(hello(*shards_[i], ranks_, model));
  }
  Message start;
  for (const auto& link : to_rank_0_) start = link->receive(Topic::start);
  const std::string group(start.take_text());
  layout_.by_layers = start.take<bool>();
  for (int rank = 0; rank < ranks_; ++rank) layout_.free_bytes.push_back(start.take<int64_t>());
  join(group, options.patience);
}

// Each waits in NCCL until all have come.
void Node::join(const std::string& group, const Patience& patience) {
  const auto check_others = [&, deadline = std::chrono::steady_clock::now() + patience.joining] {
    health_.check();
    if (std::chrono::steady_clock::now() < deadline) return;
    fail(ErrorKind::device, "NCCL has not connected the ranks within {:g} s; NCCL_DEBUG=WARN tells more",
         seconds(patience.joining));
  };
  const auto join_one = [&](size_t i) {
    Shard& shard = *shards_[i];
    if (uses_nccl(shard.device())) {
      return shard.join(card_of(shard.device())->join_group({group, shard.rank(), ranks_, check_others}), health_,
                        patience);
    }
    std::vector<Link*> links;
    for (const auto& link : shard.rank() == 0 ? std::span(others_) : std::span(to_rank_0_).subspan(i, 1))
      links.push_back(link.get());
    shard.join(std::make_unique<SimulatedSum>(shard.device(), shard.rank(), std::move(links)), health_, patience);
  };
  parallel_for(
      std::ssize(shards_), [&](int64_t i) { health_.guard(shards_[i]->rank(), [&] { join_one(i); }); },
      static_cast<int>(shards_.size()));
}

void Node::start_serving() {
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (!to_rank_0_[i]) continue;
    servers_.emplace_back([this, i] {
      try {
        shards_[i]->serve(*to_rank_0_[i]);
      } catch (const std::exception& error) {
        health_.report(fmt::format("rank {}: {}", shards_[i]->rank(), error.what()));
      }
    });
  }
}

void Node::follow() {
  start_serving();
  for (std::thread& server : std::exchange(servers_, {})) server.join();
  health_.check();
}

void Node::load(Network& network, const Checkpoint& checkpoint, Device& device, LoadOptions options) {
  const std::vector<WeightSplit> splits = split_weights(network, layout_);
  options.prepare = [&](WeightId id, const WeightInfo& /*weight*/, const WeightSource& source) {
    health_.check();
    for (const auto& shard : shards_) {
      const Slice own = slice(source, splits[id.index], shard->rank(), ranks_);
      if (!own.source.parts.empty()) shard->add_weights(id.index, shard->device().prepare(own.source));
    }
    if (source.consumed) std::ranges::for_each(source.parts, source.consumed);
    return std::make_unique<SplitWeights>(device, source, splits[id.index], ranks_, id.index);
  };
  health_.guard(shards_[0]->rank(), [&] { network.weights.load(checkpoint, device, options); });
}

}  // namespace bitmill::shards
