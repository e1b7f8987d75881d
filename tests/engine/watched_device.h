// A host device, made to look like a GPU to the engine, with a log of what it is asked to do.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/ref/ref_device.h"
#include "base/error.h"
#include "ops/ops.h"

namespace bitmill {

class WatchedDevice final : public Device {
 public:
  static constexpr int64_t kStepRows = 16;

  using Shape = std::pair<int64_t, int64_t>;  // of a step: its rows, and the single rows among them

  struct State {
    bool asynchronous = true;
    bool broken = false;  // programs throw
    int64_t free_bytes = int64_t{1} << 32;
    bool integrated = false;  // its memory is the host's, even if it is asynchronous
    int64_t largest_buffer = INT64_MAX;
    int64_t step_rows = kStepRows;
    /// A letter for each call: Allocate, Compile, Upload, Run, start a copy Back, Wait for one, Synchronize, Download.
    std::string log;
    std::vector<Shape> steps;
    /// If set, each run of a program adds this to `time`.
    std::function<double(std::span<const Op>)> time_of;
    double time = 0;
    bool poisons = false;  // new memory is NaN
    bool computes = true;  // if not, programs do nothing
  };
  explicit WatchedDevice(std::unique_ptr<Device> inner = make_ref_device()) : inner_(std::move(inner)) {}
  State& state() { return state_; }

  [[nodiscard]] std::string name() const override { return "watched"; }
  [[nodiscard]] std::string description() const override { return name(); }
  [[nodiscard]] MemoryInfo memory() const override {
    return {state_.free_bytes, state_.free_bytes, state_.integrated || !state_.asynchronous, state_.largest_buffer};
  }
  [[nodiscard]] int64_t preferred_step_rows() const override { return state_.step_rows; }
  [[nodiscard]] bool is_asynchronous() const override { return state_.asynchronous; }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return inner_->kv_page_bytes(layout); }
  [[nodiscard]] bool can_access(const void* address) const override { return inner_->can_access(address); }

  Buffer allocate(int64_t bytes) override {
    if (bytes > state_.largest_buffer) fail(ErrorKind::out_of_memory, "the buffer is too long");
    state_.log += 'A';
    state_.free_bytes -= bytes;
    Buffer inner = inner_->allocate(bytes);
    if (state_.poisons) std::fill_n(inner.get(), bytes, std::byte{0xFF});
    const auto free = inner.get_deleter();
    return {inner.release(), [this, bytes, free](std::byte* data) {
              state_.free_bytes += bytes;
              free(data);
            }};
  }
  void upload(void* to, const void* from, int64_t bytes) override {
    state_.log += 'U';
    inner_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) override {
    state_.log += 'D';
    inner_->download(to, from, bytes);
  }
  void copy(void* to, const void* from, int64_t bytes) override { inner_->copy(to, from, bytes); }
  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<WatchedReadback>(state_, inner_->make_readback(bytes));
  }
  void synchronize(Stream stream) override {
    state_.log += 'S';
    inner_->synchronize(stream);
  }
  std::unique_ptr<Weights> prepare(const WeightSource& source) override { return inner_->prepare(source); }
  std::unique_ptr<Weights> borrow(const WeightSource& source) override { return inner_->borrow(source); }
  void run(std::span<const Op> ops, Stream /*stream*/) override {
    WatchedProgram(state_, *inner_, {ops.begin(), ops.end()}).run();
  }
  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    state_.log += 'C';
    return std::make_unique<WatchedProgram>(state_, *inner_, std::move(ops));
  }

 private:
  /// No rows for a step's draws alone.
  static Shape shape_of(std::span<const Op> ops) {
    if (!std::holds_alternative<Embed>(ops[0])) return {};
    const auto found = std::ranges::find_if(ops, [](const Op& op) { return std::holds_alternative<Attention>(op); });
    return {std::get<Embed>(ops[0]).y.rows, found == ops.end() ? 0 : std::get<Attention>(*found).batch.single_rows};
  }

  class WatchedProgram final : public Program {
   public:
    WatchedProgram(State& state, Device& inner, std::vector<Op> ops)
        : state_(&state),
          shape_(shape_of(ops)),
          time_(state.time_of ? state.time_of(ops) : 0),
          inner_(state.computes ? inner.compile(std::move(ops)) : nullptr) {}
    void run() override {
      if (state_->broken) fail(ErrorKind::device, "broken on purpose");
      state_->log += 'R';
      state_->steps.push_back(shape_);
      state_->time += time_;
      if (inner_) inner_->run();
    }

   private:
    State* state_;
    Shape shape_;
    double time_;
    std::unique_ptr<Program> inner_;
  };

  class WatchedReadback final : public Readback {
   public:
    WatchedReadback(State& state, std::unique_ptr<Readback> inner) : state_(&state), inner_(std::move(inner)) {}
    void start(const void* from, int64_t bytes) override {
      state_->log += 'B';
      inner_->start(from, bytes);
    }
    std::span<const std::byte> wait() override {
      state_->log += 'W';
      return inner_->wait();
    }

   private:
    State* state_;
    std::unique_ptr<Readback> inner_;
  };

  State state_;
  std::unique_ptr<Device> inner_;
};

}  // namespace bitmill
