// Compiles a program for each shape of step, and keeps the most recently used.
#include "engine/executor.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr size_t kMaxPrograms = 96;
constexpr int64_t kFirstScratchBytes = 16 << 20;  // enough for decoding and short prompts
constexpr int64_t kIdBytes = sizeof(int32_t);

StepShape largest_shape(const StepLimits& limits) {
  return {.rows = limits.rows,
          .sequences = limits.sequences,
          .logit_rows = limits.sequences,
          .table_width = limits.pages,
          .greedy = false,
          .rings = limits.ring_pages > 0};
}

}  // namespace

Executor::Executor(Device& device, const Network& network, std::span<const KvCache> caches, const StepLimits& limits)
    : device_(&device),
      network_(&network),
      caches_(caches),
      limits_(limits),
      scratch_{.most = scratch_bytes(network, limits)},
      metadata_{.most = StepLayout(largest_shape(limits)).bytes()},
      draws_(device.allocate(limits.sequences * kIdBytes)),
      host_draws_(limits.sequences) {
  reserve(scratch_, std::min(kFirstScratchBytes, scratch_.most));
  reserve(metadata_, metadata_.most);
  device.upload(draws_.get(), host_draws_.data(), limits.sequences * kIdBytes);
  for (auto& readback : readbacks_) readback = device.make_readback(limits.sequences * kIdBytes);
}

int64_t Executor::scratch_bytes(const Network& network, const StepLimits& limits) {
  // These ops never run, so any address will do. A step of one row more also has the gather that this one may lack.
  std::byte anywhere{};
  const std::vector<KvCache> caches(network.caches.size());
  StepShape shape = largest_shape(limits);
  shape.rows = std::max(shape.rows, shape.logit_rows + 1);
  Step step = StepLayout(shape).step(&anywhere);
  step.caches = caches;
  Graph graph(network.weights, step, &anywhere);
  network.emit(graph);
  return graph.scratch_bytes();
}

void Executor::queue(std::span<const Segment> segments, int64_t candidates) {
  invariant(queued_ - collected_ < kMaxQueued, "a readback is free");
  const StepShape shape = shape_of(segments, limits_.pages, candidates);
  launch(segments, shape);
  // Also after a step with no draws: waiting for it keeps a long prompt from being queued whole, beyond cancelling.
  readbacks_[queued_ % kMaxQueued]->start(draws_.get(), limits_.sequences * kIdBytes);
  ++queued_;
}

std::span<const int32_t> Executor::collect() {
  invariant(collected_ < queued_, "a step is queued");
  const std::span<const std::byte> bytes = readbacks_[collected_++ % kMaxQueued]->wait();
  std::memcpy(host_draws_.data(), bytes.data(), host_draws_.size() * kIdBytes);
  return host_draws_;
}

void Executor::compute_logits(std::span<const Segment> segments, std::vector<float>& logits) {
  const Tensor result = launch(segments, shape_of(segments, limits_.pages, 0)).logits;
  logits.resize(result.rows * result.cols);
  device_->download(logits.data(), result.data, std::ssize(logits) * size_of(DType::f32));
}

const Executor::Compiled& Executor::launch(std::span<const Segment> segments, const StepShape& shape) {
  auto found = programs_.find(shape);
  if (found == programs_.end()) {
    if (programs_.size() == kMaxPrograms) {
      programs_.erase(std::ranges::min_element(programs_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    Compiled compiled = compile(shape);
    found = programs_.emplace(shape, std::move(compiled)).first;
  }
  found->second.last_use = ++launches_;
  const StepLayout layout(shape);
  layout.pack(segments, host_metadata_);
  device_->upload(metadata_.memory.get(), host_metadata_.data(), layout.bytes());
  found->second.program->run();
  return found->second;
}

Executor::Compiled Executor::compile(const StepShape& shape) {
  const StepLayout layout(shape);
  reserve(metadata_, layout.bytes());
  const Tensor draws{draws_.get(), DType::i32, 1, limits_.sequences};
  Step step = layout.step(metadata_.memory.get());
  step.earlier = draws;
  step.caches = caches_;

  Graph graph(network_->weights, step, scratch_.memory.get());
  Tensor logits = network_->emit(graph);
  if (graph.scratch_bytes() > scratch_.bytes) {
    reserve(scratch_, graph.scratch_bytes());
    graph = Graph(network_->weights, step, scratch_.memory.get());
    logits = network_->emit(graph);
  }
  if (shape.candidates > 0) {
    graph.add(Sample{.logits = logits.col_range(0, shape.candidates),
                     .tokens = draws.col_range(0, logits.rows),
                     .settings = layout.sample_settings(metadata_.memory.get())});
  }
  return {device_->compile(graph.take_ops()), logits};
}

void Executor::reserve(Arena& arena, int64_t needed) {
  if (needed <= arena.bytes) return;
  if (!programs_.empty()) device_->synchronize({});
  programs_.clear();  // they hold the old addresses
  const int64_t bytes = std::max(needed, std::min(2 * arena.bytes, arena.most));
  arena.memory.reset();  // first, so that the old and the new never add up
  arena.bytes = 0;
  arena.memory = device_->allocate(bytes);
  arena.bytes = bytes;
}

}  // namespace bitmill
