// A device that is another one, but for what a derived class overrides.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/device.h"
#include "ops/ops.h"

namespace bitmill {

class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(Device& inner) : inner_(inner) {}

  [[nodiscard]] std::string name() const override { return inner_.name(); }
  [[nodiscard]] std::string description() const override { return inner_.description(); }
  [[nodiscard]] MemoryInfo memory() const override { return inner_.memory(); }
  [[nodiscard]] int64_t preferred_step_rows() const override { return inner_.preferred_step_rows(); }
  [[nodiscard]] bool is_asynchronous() const override { return inner_.is_asynchronous(); }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return inner_.kv_page_bytes(layout); }
  [[nodiscard]] bool can_access(const void* address) const override { return inner_.can_access(address); }

  Buffer allocate(int64_t bytes) override { return inner_.allocate(bytes); }
  Buffer allocate_queued(int64_t bytes, Stream stream) override { return inner_.allocate_queued(bytes, stream); }
  void upload(void* to, const void* from, int64_t bytes) override { inner_.upload(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { inner_.download(to, from, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override { inner_.copy(to, from, bytes); }
  std::unique_ptr<Readback> make_readback(int64_t bytes) override { return inner_.make_readback(bytes); }
  void synchronize(Stream stream) override { inner_.synchronize(stream); }

  std::unique_ptr<Weights> prepare(const WeightSource& source) override { return inner_.prepare(source); }
  std::unique_ptr<Weights> borrow(const WeightSource& source) override { return inner_.borrow(source); }
  void run(std::span<const Op> ops, Stream stream) override { inner_.run(ops, stream); }
  std::unique_ptr<Program> compile(std::vector<Op> ops) override { return inner_.compile(std::move(ops)); }

 private:
  Device& inner_;
};

}  // namespace bitmill
