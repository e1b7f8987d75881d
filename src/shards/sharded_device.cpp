#include "shards/sharded_device.h"

#include <algorithm>
#include <mutex>

namespace bitmill::shards {
namespace {

constexpr uint64_t kFirstOwnId = uint64_t{1} << 32;  // beyond the network's weights
constexpr int64_t kFirstWorkspaceBytes = 1024;

/// What an aborted sum leaves behind is no result.
class WatchedReadback final : public Readback {
 public:
  WatchedReadback(std::unique_ptr<Readback> readback, const Health& health)
      : readback_(std::move(readback)), health_(health) {}

  void start(const void* from, int64_t bytes) override { readback_->start(from, bytes); }
  std::span<const std::byte> wait() override {
    const std::span<const std::byte> bytes = readback_->wait();
    health_.check();
    return bytes;
  }

 private:
  std::unique_ptr<Readback> readback_;
  const Health& health_;
};

class ShardedDevice final : public Device {
 public:
  ShardedDevice(Node& node, std::string name)
      : node_(node),
        own_(node.first_shard().device()),
        name_(std::move(name)),
        caches_{node.ranks(), node.layout().by_layers} {}

  // The others must have received the last sum before this process may end.
  ~ShardedDevice() override {
    spare_ = zeros_ = {};
    unless_failed([&] { await_all(); });
  }

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::string description() const override {
    return fmt::format("{} ranks; rank 0: {}", node_.ranks(), own_.description());
  }
  [[nodiscard]] MemoryInfo memory() const override { return await_all(); }
  [[nodiscard]] int64_t preferred_step_rows() const override { return own_.preferred_step_rows(); }
  [[nodiscard]] bool is_asynchronous() const override { return own_.is_asynchronous(); }
  [[nodiscard]] bool can_access(const void* address) const override { return own_.can_access(address); }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override {
    KvLayout own = layout;
    if (caches_.splits_heads(layout)) own.heads /= node_.ranks();
    return own_.kv_page_bytes(own);
  }

  Buffer allocate(int64_t bytes) override {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<std::byte> own = own_.allocate(bytes);
    tell_others(Message(Topic::allocate).put(own.get()).put(bytes));
    return {own.get(), [this, own](std::byte* data) mutable {
              const std::scoped_lock freeing(mutex_);
              caches_.owners.erase(data);
              unless_failed([&] { tell_others(Message(Topic::free).put(data)); });
              own.reset();
            }};
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    own_.upload(to, from, bytes);
    tell_others(Message(Topic::upload).put(to).put_text({static_cast<const char*>(from), static_cast<size_t>(bytes)}));
  }
  void download(void* to, const void* from, int64_t bytes) override {
    own_.download(to, from, bytes);
    node_.health().check();
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    const std::scoped_lock lock(mutex_);
    own_.copy(to, from, bytes);
    tell_others(Message(Topic::copy).put(to).put(from).put(bytes));
  }
  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<WatchedReadback>(own_.make_readback(bytes), node_.health());
  }
  void synchronize(Stream /*stream*/) override { await_all(); }

  std::unique_ptr<Weights> prepare(const WeightSource& source) override {
    const uint64_t id = next_id_++;
    Shard& shard = node_.first_shard();
    shard.add_weights(id, own_.prepare(source));
    const WeightSplit split{.axis = WeightSplit::Axis::rows, .owner = 0};
    return std::make_unique<SplitWeights>(*this, source, split, node_.ranks(), id,
                                          [&shard, id] { shard.drop_weights(id); });
  }
  std::unique_ptr<Weights> borrow(const WeightSource& /*source*/) override {
    fail(ErrorKind::unsupported, "weights cannot be used in place on several devices");
  }

  void run(std::span<const Op> ops, Stream /*stream*/) override {
    const std::scoped_lock lock(mutex_);
    on_all(messages_for(ops, Message(Topic::run)));
  }

  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    const std::scoped_lock lock(mutex_);
    const uint64_t id = next_id_++;
    on_all(messages_for(ops, Message(Topic::compile).put(id)));
    return std::make_unique<ShardedProgram>(*this, id);
  }

 private:
  /// Memory that all programs share. One that outgrows it gets a new one, and the older programs keep the old.
  struct Arena {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  class ShardedProgram final : public Program {
   public:
    ShardedProgram(ShardedDevice& device, uint64_t id)
        : device_(device), id_(id), kept_{device.spare_, device.zeros_} {}
    ~ShardedProgram() override {
      device_.unless_failed([&] { tell_all(Topic::drop_program); });
    }
    void run() override { tell_all(Topic::run_program); }

   private:
    void tell_all(Topic topic) {
      const std::scoped_lock lock(device_.mutex_);
      device_.on_all(std::vector<Message>(device_.node_.ranks(), Message(topic).put(id_)));
    }

    ShardedDevice& device_;
    uint64_t id_;
    std::vector<Arena> kept_;
  };

  /// For destructors. The next call that can throw reports the failure.
  template <class Body>
  void unless_failed(const Body& body) const noexcept {
    try {
      body();
    } catch (const std::exception& error) {
      node_.health().report(error.what());
    }
  }

  void tell_others(const Message& message) const {
    for (const auto& link : node_.others()) link->send(message);
  }

  /// Once the others have their messages they wait for rank 0, so an error here must reach them.
  void on_all(std::vector<Message> messages) {
    for (int rank = 1; rank < node_.ranks(); ++rank) node_.others()[rank - 1]->send(messages[rank]);
    node_.health().guard(0, [&] { node_.first_shard().apply(std::move(messages[0])); });
  }

  /// Returns the least memory of any rank.
  MemoryInfo await_all() const {  // NOLINT(modernize-use-nodiscard)
    const std::scoped_lock lock(mutex_);
    own_.synchronize({});
    tell_others(Message(Topic::synchronize));
    MemoryInfo least = own_.memory();
    for (const auto& link : node_.others()) {
      const auto memory = link->receive(Topic::synchronize).take<MemoryInfo>();
      if (memory.free < least.free) least = memory;
    }
    return least;
  }

  bool grow(Arena& arena, int64_t bytes) {
    if (arena.memory && bytes <= arena.bytes) return false;
    const int64_t size = std::max({bytes, arena.bytes * 3 / 2, kFirstWorkspaceBytes});
    arena = {allocate(size), size};
    return true;
  }

  std::vector<Message> messages_for(std::span<const Op> ops, const Message& start) {
    for (const Op& op : ops) validate(op, *this);
    grow(spare_, 0);  // the rewrite takes offsets from it
    const auto rewritten = [&] { return rewrite(ops, *this, {spare_.memory.get(), zeros_.memory.get()}, caches_); };
    Rewritten steps = rewritten();
    const bool has_new_zeros = grow(zeros_, steps.zero_bytes);
    if (has_new_zeros) upload(zeros_.memory.get(), std::vector<std::byte>(zeros_.bytes).data(), zeros_.bytes);
    if (grow(spare_, steps.spare_bytes) || has_new_zeros) steps = rewritten();
    std::vector<Message> messages(node_.ranks(), start);
    for (int rank = 0; rank < node_.ranks(); ++rank) put_steps(messages[rank], std::move(steps.ranks[rank]), *this);
    return messages;
  }

  Node& node_;
  Device& own_;
  std::string name_;
  mutable std::recursive_mutex mutex_;  // so that every rank gets the calls in one order
  std::atomic<uint64_t> next_id_ = kFirstOwnId;
  CacheHomes caches_;
  Arena spare_;
  Arena zeros_;
};

}  // namespace

std::unique_ptr<Device> make_sharded_device(Node& node, std::string name) {
  return std::make_unique<ShardedDevice>(node, std::move(name));
}

}  // namespace bitmill::shards
