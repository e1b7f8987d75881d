// MTLCommandQueue, command buffers and encoders. Work runs as late as Metal allows, when something waits for it, so a
// missing wait or an early release shows.
#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "metal/stand_in/resources.h"

namespace stand_in {
namespace {

struct Size {
  uint64_t width, height, depth;
};
struct Range {
  uint64_t location, length;
};
enum Status : uint64_t { kNotEnqueued = 0, kCommitted = 2, kCompleted = 4, kError = 5 };

using Handle = std::weak_ptr<const Storage>;

struct Work {
  std::vector<std::function<void()>> steps;
  Status status = kNotEnqueued;
  bool encoding = false;
  bool computes = false;
};

std::mutex gpu_mutex;
std::deque<std::shared_ptr<Work>> committed;

std::byte* span_of(const Handle& handle, uint64_t offset, uint64_t bytes) {
  const auto storage = handle.lock();
  require(storage != nullptr, "a buffer was released before its work ran");
  require(offset + bytes <= storage->bytes, "a range lies outside its buffer");
  return storage->data + offset;
}

class Encoder : public Object {
 public:
  explicit Encoder(std::shared_ptr<Work> work) : work_(std::move(work)) {
    require(!work_->encoding && work_->status == kNotEnqueued, "a command buffer cannot take another encoder now");
    work_->encoding = true;
  }
  ~Encoder() override { require(ended_, "an encoder was released without endEncoding"); }

  Reply receive(Message& message) override {
    if (message != "endEncoding") return Object::receive(message);
    ended_ = true;
    work_->encoding = false;
    return {};
  }

 protected:
  void add(std::function<void()> step) {
    require(!ended_, "an encoder is used after endEncoding");
    work_->steps.push_back(std::move(step));
  }

 private:
  std::shared_ptr<Work> work_;
  bool ended_ = false;
};

struct BlitEncoder final : Encoder {
  using Encoder::Encoder;

  Reply receive(Message& message) override {
    if (message == "fillBuffer:range:value:") {
      const Handle to = message.object<Buffer>().storage();
      const auto range = message.next<Range>();
      const uint8_t value = message.byte();
      require((range.location | range.length) % 4 == 0 && range.length > 0, "a fill is not of whole words");
      add([=] { std::memset(span_of(to, range.location, range.length), value, range.length); });
    } else if (message == "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:") {
      const Handle from = message.object<Buffer>().storage();
      const uint64_t from_offset = message.number();
      const Handle to = message.object<Buffer>().storage();
      const uint64_t to_offset = message.number();
      const uint64_t bytes = message.number();
      require((from_offset | to_offset | bytes) % 4 == 0 && bytes > 0, "a copy is not of whole words");
      add([=] { std::memcpy(span_of(to, to_offset, bytes), span_of(from, from_offset, bytes), bytes); });
    } else {
      return Encoder::receive(message);
    }
    return {};
  }
};

class ComputeEncoder final : public Encoder {
 public:
  using Encoder::Encoder;

  Reply receive(Message& message) override {
    if (message == "useResources:count:usage:") {
      use_resources(message);
    } else if (message == "setComputePipelineState:") {
      pipeline_ = &message.object<Pipeline>();
    } else if (message == "setBytes:length:atIndex:") {
      const auto* words = message.next<const uint64_t*>();
      const uint64_t bytes = message.number();
      require(bytes > 0 && bytes <= 4096 && message.number() == 0, "setBytes is out of range");
      arguments_.assign(words, words + bytes / 8);
    } else if (message == "setThreadgroupMemoryLength:atIndex:") {
      shared_bytes_ = message.number();
      require(shared_bytes_ % 16 == 0 && shared_bytes_ <= 32768 && message.number() == 0,
              "threadgroup memory is out of range");
    } else if (message == "dispatchThreadgroups:threadsPerThreadgroup:") {
      dispatch(message);
    } else {
      return Encoder::receive(message);
    }
    return {};
  }

 private:
  void use_resources(Message& message) {
    auto* const* resources = message.next<Object* const*>();
    const uint64_t number = message.number();
    const uint64_t usage = message.number();
    for (uint64_t i = 0; i < number; ++i) {
      const auto storage = dynamic_cast<Buffer&>(*resources[i]).storage().lock();
      require(usage == (storage->owned ? 3 : 1), "a mapped file is to be read, and any other buffer read and written");
      resident_.emplace_back(storage->gpu_address, storage);
    }
  }

  void dispatch(Message& message) {
    const auto groups = message.next<Size>();
    const auto threads = message.next<Size>();
    require(pipeline_ != nullptr, "a dispatch has no pipeline");
    const Compiled& function = pipeline_->function;
    require(threads.width > 0 && threads.width % 32 == 0 && threads.width <= pipeline_->most_threads &&
                threads.height == 1 && threads.depth == 1 && groups.width > 0 && groups.height > 0 && groups.depth == 1,
            function.name + ": a dispatch's size is out of range");
    require(arguments_.size() == function.is_pointer.size() && function.has_shared == (shared_bytes_ > 0),
            function.name + ": its arguments or threadgroup memory are not set");
    std::vector<std::pair<size_t, Handle>> pointers;
    std::vector<uint64_t> arguments = arguments_;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!function.is_pointer[i] || arguments[i] == 0) continue;
      const auto found = std::ranges::find_if(
          resident_, [&](const auto& buffer) { return arguments[i] - buffer.first < buffer.second.lock()->bytes; });
      require(found != resident_.end(), function.name + ": a pointer is not the GPU address of a buffer in use");
      arguments[i] -= found->first;
      pointers.emplace_back(i, found->second);
    }
    Dispatch grid{function.name,
                  function.entry,
                  nullptr,
                  shared_bytes_,
                  {static_cast<unsigned>(groups.width), static_cast<unsigned>(groups.height), 1},
                  static_cast<unsigned>(threads.width)};
    count(function.name);
    add([=]() mutable {
      for (const auto& [i, handle] : pointers)
        arguments[i] = reinterpret_cast<uint64_t>(span_of(handle, arguments[i], 0));
      grid.buffer = arguments.data();
      if (!has_fault("idle_gpu")) run_grid(grid);
    });
  }

  const Pipeline* pipeline_ = nullptr;
  std::vector<uint64_t> arguments_;
  uint64_t shared_bytes_ = 0;
  std::vector<std::pair<uint64_t, Handle>> resident_;  // with their GPU addresses
};

class CommandBuffer final : public Object {
 public:
  ~CommandBuffer() override {
    require(work_->status >= kCompleted, "a command buffer was dropped without a look at its status");
  }

  Reply receive(Message& message) override {
    if (message == "blitCommandEncoder") return (new BlitEncoder(work_))->autorelease();
    if (message == "computeCommandEncoder") {
      work_->computes = true;
      count("compute_encoders");
      return (new ComputeEncoder(work_))->autorelease();
    }
    if (message == "error") return work_->status == kError ? make_error("a fault made to order") : nullptr;
    if (message != "status" && message != "commit" && message != "waitUntilCompleted") return Object::receive(message);
    const std::scoped_lock lock(gpu_mutex);
    if (message == "status") return work_->status;
    message == "commit" ? commit() : wait();
    return {};
  }

 private:
  void commit() {
    require(!work_->encoding && work_->status == kNotEnqueued, "a command buffer cannot be committed now");
    work_->status = kCommitted;
    committed.push_back(work_);
    count("command_buffers");
  }

  void wait() {
    require(work_->status != kNotEnqueued, "a wait for a command buffer that was never committed");
    for (; work_->status == kCommitted; committed.pop_front()) {
      Work& work = *committed.front();
      for (const auto& step : work.steps) step();
      work.status = work.computes && has_fault("gpu_error") ? kError : kCompleted;
    }
  }

  std::shared_ptr<Work> work_ = std::make_shared<Work>();
};

struct Queue final : Object {
  Reply receive(Message& message) override {
    return message == "commandBuffer" ? (new CommandBuffer)->autorelease() : Object::receive(message);
  }
};

}  // namespace

Object* make_queue() { return new Queue; }

}  // namespace stand_in
