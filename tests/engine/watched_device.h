// The reference device, made to look like a GPU to the engine, with a log of what it is asked to do.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/ref/ref_device.h"
#include "base/error.h"

namespace bitmill {

class WatchedDevice final : public Device {
 public:
  static constexpr int64_t kStepRows = 16;

  struct State {
    bool asynchronous = true;
    bool broken = false;  // programs throw
    int64_t free_bytes = int64_t{1} << 32;
    int64_t step_rows = kStepRows;
    /// A letter for each call: Allocate, Compile, Upload, Run, start a copy Back, Wait for one, Synchronize, Download.
    std::string log;
    std::vector<std::pair<int64_t, int64_t>> steps;  // of each run: its rows, and the single rows among them
  };
  State& state() { return state_; }

  [[nodiscard]] std::string name() const override { return "watched"; }
  [[nodiscard]] std::string description() const override { return name(); }
  [[nodiscard]] MemoryInfo memory() const override { return {state_.free_bytes, state_.free_bytes}; }
  [[nodiscard]] int64_t preferred_step_rows() const override { return state_.step_rows; }
  [[nodiscard]] bool is_asynchronous() const override { return state_.asynchronous; }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return ref_->kv_page_bytes(layout); }
  [[nodiscard]] bool can_access(const void* address) const override { return ref_->can_access(address); }

  Buffer allocate(int64_t bytes) override {
    state_.log += 'A';
    state_.free_bytes -= bytes;
    return {ref_->allocate(bytes).release(), [this, bytes, free = ref_->allocate(1).get_deleter()](std::byte* data) {
              state_.free_bytes += bytes;
              free(data);
            }};
  }
  void upload(void* to, const void* from, int64_t bytes) override {
    state_.log += 'U';
    ref_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) override {
    state_.log += 'D';
    ref_->download(to, from, bytes);
  }
  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<WatchedReadback>(state_, ref_->make_readback(bytes));
  }
  void synchronize(Stream stream) override {
    state_.log += 'S';
    ref_->synchronize(stream);
  }
  std::unique_ptr<Weights> prepare(const WeightSource& source) override { return ref_->prepare(source); }
  std::unique_ptr<Weights> borrow(const WeightSource& source) override { return ref_->borrow(source); }
  void run(std::span<const Op> ops, Stream stream) override { ref_->run(ops, stream); }
  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    state_.log += 'C';
    const auto is_attention = [](const Op& op) { return std::holds_alternative<Attention>(op); };
    const Batch batch = std::get<Attention>(*std::ranges::find_if(ops, is_attention)).batch;
    return std::make_unique<WatchedProgram>(state_, batch, ref_->compile(std::move(ops)));
  }

 private:
  class WatchedProgram final : public Program {
   public:
    WatchedProgram(State& state, const Batch& batch, std::unique_ptr<Program> inner)
        : state_(&state), batch_(batch), inner_(std::move(inner)) {}
    void run() override {
      if (state_->broken) fail(ErrorKind::device, "broken on purpose");
      state_->log += 'R';
      state_->steps.emplace_back(batch_.positions.cols, batch_.single_rows);
      inner_->run();
    }

   private:
    State* state_;
    Batch batch_;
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
  std::unique_ptr<Device> ref_ = make_ref_device();
};

}  // namespace bitmill
