// A shape of step gets a program at once if it only decodes, and otherwise when it comes again: under mixed traffic
// most steps with a prompt never do, and a CUDA graph takes longer to make than it saves in one run.
#include "engine/executor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr int64_t kMostWarmBatch = 64;
constexpr int64_t kPrograms = 96;  // and four for each size of batch up to that
constexpr int64_t kShapesSeenOnce = 64;
constexpr int64_t kFirstScratchBytes = 16 << 20;  // enough for decoding and short prompts
constexpr int64_t kFirstChangeBytes = 12 << 10;   // for each draw
constexpr int64_t kWordBytes = sizeof(int32_t);

StepShape largest_shape(const StepLimits& limits) {
  return {.rows = limits.rows,
          .sequences = limits.sequences,
          .logit_rows = limits.draws,
          .table_width = limits.pages,
          .greedy = false,
          .changes_logits = true,
          .window_table = true,
          .states = true};
}

int64_t top_logprobs(const StepShape& shape) {
  return shape.top_logprobs ? std::min(kMaxTopLogprobs, shape.candidates) : 0;
}

int64_t result_bytes(const StepLimits& limits, int64_t logprob_rows) {
  return (limits.draws + logprob_rows * StepResult::kLogprobWords) * kWordBytes;
}

/// A matmul's kernels change only where its rows pass a multiple of a block of tokens, and long steps use large blocks.
int64_t next_warm_size(int64_t rows) { return rows < 8 ? rows + 1 : rows + (rows < 128 ? 8 : rows < 256 ? 16 : 32); }

}  // namespace

void StepResult::read_logprobs(int64_t row, int64_t top, Drawn& drawn) const {
  const int64_t first = rows_ + row * kLogprobWords;
  drawn.logprob = word<float>(first);
  for (int64_t i = 1; i <= std::min(top, top_); ++i) {
    drawn.top.push_back({word<int32_t>(first + kMaxTopLogprobs + i), word<float>(first + i)});
  }
}

Executor::Executor(Device& device, const Network& network, const KvPool& pool, const StepLimits& limits,
                   bool batch_invariant)
    : device_(&device),
      network_(&network),
      pool_(&pool),
      limits_(limits),
      batch_invariant_(batch_invariant),
      scratch_{.most = scratch_bytes(network, limits)},
      metadata_{.most = StepLayout(largest_shape(limits)).bytes()},
      changes_{.most = INT64_MAX},
      results_(device.allocate(result_bytes(limits, limits.draws))) {
  reserve(scratch_, std::min(kFirstScratchBytes, scratch_.most));
  reserve(metadata_, metadata_.most);
  if (!network.pooling) reserve(changes_, std::min(limits.draws, kMostWarmBatch) * kFirstChangeBytes);
  const std::vector<std::byte> zeros(result_bytes(limits, limits.draws));
  device.upload(results_.get(), zeros.data(), std::ssize(zeros));
  for (Queued& queued : readbacks_) queued.readback = device.make_readback(std::ssize(zeros));
}

int64_t Executor::scratch_bytes(const Network& network, const StepLimits& limits) {
  // These ops never run, so any address will do. A step of one row more also has the gather that this one may lack.
  std::byte anywhere{};
  const std::vector<KvCache> caches(network.caches.size());
  const std::vector<Tensor> states(network.states.size());
  StepShape shape = largest_shape(limits);
  shape.rows = std::max(shape.rows, shape.logit_rows + 1);
  Step step = StepLayout(shape).step(&anywhere);
  step.caches = caches;
  step.states = states;
  Graph graph(network.weights, step, &anywhere);
  const Tensor logits = network.emit(graph);
  graph.activation(logits.rows, logits.cols);  // the copy that penalties change
  return graph.scratch_bytes();
}

void Executor::warm_up(int64_t candidates, bool window_table) {
  reserve(scratch_, scratch_.most);
  const auto shape_with = [&](int64_t single_rows, int64_t prompt_rows, int64_t logit_rows) {
    return StepShape{.rows = single_rows + prompt_rows,
                     .sequences = single_rows + (prompt_rows > 0 ? 1 : 0),
                     .single_rows = single_rows,
                     .logit_rows = logit_rows,
                     .table_width = table_width(1, limits_.pages),
                     .candidates = logit_rows > 0 ? candidates : 0,
                     .window_table = window_table,
                     .states = !network_->states.empty()};
  };
  const auto compile = [&](const StepShape& shape) { return device_->compile(emit(shape).ops); };
  // The largest first, so that the back end's scratch grows once.
  if (limits_.rows > 1) compile(shape_with(0, limits_.rows, 0));
  for (int64_t rows = 2; rows <= limits_.rows; rows = next_warm_size(rows)) {
    compile(shape_with(0, rows, std::min(rows, limits_.draws)));
  }
  for (int64_t singles = 0; singles < std::min({int64_t{3}, limits_.sequences, limits_.rows - 1}); ++singles) {
    StepShape shape = shape_with(singles, 2, singles + 1);
    shape.changes_logits = shape.logprobs = shape.top_logprobs = true;
    compile(shape);
  }
  for (int64_t batch = 1; batch <= std::min(limits_.sequences, kMostWarmBatch); ++batch) {
    StepShape shape = shape_with(batch, 0, batch);
    for (const bool greedy : {true, false}) {
      shape.greedy = greedy;
      std::unique_ptr<Program> program = compile(shape);
      remember(shape).program = std::move(program);
    }
  }
}

StepShape Executor::shape_for(std::span<const Segment> segments, const Draws& draws) const {
  StepShape shape = shape_of(segments, draws, limits_.pages);
  shape.states = !network_->states.empty();
  return shape;
}

void Executor::queue(std::span<const Segment> segments, const Draws& draws) {
  invariant(queued_ - collected_ < kMaxQueued, "a readback is free");
  const StepShape shape = shape_for(segments, draws);
  if (shape.changes_logits) {
    const auto bytes = static_cast<int64_t>(std::span(draws.changes).size_bytes());
    reserve(changes_, bytes);
    device_->upload(changes_.memory.get(), draws.changes.data(), bytes);
  }
  launch(segments, draws, shape);
  // Also after a step with no draws: waiting for it keeps a long prompt from being queued whole, beyond cancelling.
  Queued& queued = readbacks_[queued_ % kMaxQueued];
  queued.readback->start(results_.get(), result_bytes(limits_, shape.logprobs ? shape.logit_rows : 0));
  queued.top_logprobs = top_logprobs(shape);
  ++queued_;
}

StepResult Executor::collect() {
  invariant(collected_ < queued_, "a step is queued");
  const Queued& queued = readbacks_[collected_++ % kMaxQueued];
  return {queued.readback->wait(), limits_.draws, queued.top_logprobs};
}

void Executor::compute_logits(std::span<const Segment> segments, std::vector<float>& logits) {
  const Tensor result = launch(segments, {}, shape_for(segments, {}));
  logits.resize(result.rows * result.cols);
  device_->download(logits.data(), result.data, std::ssize(logits) * size_of(DType::f32));
}

Tensor Executor::launch(std::span<const Segment> segments, const Draws& draws, const StepShape& shape) {
  const auto found = programs_.find(shape);
  const bool seen = found != programs_.end();
  Compiled* compiled = seen ? &found->second : nullptr;
  Emitted emitted;
  if (!seen || !compiled->program) {
    emitted = emit(shape);  // which may forget every program
    compiled = &remember(shape);
    compiled->logits = emitted.logits;
    if (seen || shape.single_rows == shape.rows) compiled->program = device_->compile(std::exchange(emitted.ops, {}));
  }
  compiled->last_use = ++launches_;
  const StepLayout layout(shape);
  layout.pack(segments, draws, host_metadata_);
  device_->upload(metadata_.memory.get(), host_metadata_.data(), layout.bytes());
  if (compiled->program) {
    compiled->program->run();
  } else {
    device_->run(emitted.ops, {});
  }
  return compiled->logits;
}

// The two kinds are counted apart, so that shapes which come once do not push out the programs.
Executor::Compiled& Executor::remember(const StepShape& shape) {
  for (const bool has_program : {false, true}) {
    int64_t count = 0;
    auto oldest = programs_.end();
    for (auto entry = programs_.begin(); entry != programs_.end(); ++entry) {
      if (static_cast<bool>(entry->second.program) != has_program) continue;
      if (count++ == 0 || entry->second.last_use < oldest->second.last_use) oldest = entry;
    }
    const int64_t most = has_program ? kPrograms + 4 * std::min(limits_.sequences, kMostWarmBatch) : kShapesSeenOnce;
    if (count >= most) programs_.erase(oldest);
  }
  return programs_[shape];
}

Executor::Emitted Executor::emit(const StepShape& shape) {
  const StepLayout layout(shape);
  reserve(metadata_, layout.bytes());
  Step step = layout.step(metadata_.memory.get());
  step.earlier = {results_.get(), DType::i32, 1, limits_.draws};
  step.caches = pool_->caches();
  step.states = pool_->states();
  step.batch_invariant = batch_invariant_;
  while (true) {
    Graph graph(network_->weights, step, scratch_.memory.get());
    const Tensor logits = network_->emit(graph);
    if (shape.candidates > 0) emit_draws(graph, shape, logits);
    if (graph.scratch_bytes() <= scratch_.bytes) return {graph.take_ops(), logits};
    reserve(scratch_, graph.scratch_bytes());
  }
}

void Executor::emit_draws(Graph& graph, const StepShape& shape, const Tensor& logits) const {
  const StepLayout layout(shape);
  const Tensor tokens{results_.get(), DType::i32, 1, logits.rows};
  Tensor changed = logits;
  if (shape.changes_logits) {
    if (shape.logprobs) {
      changed = graph.activation(logits.rows, logits.cols);
      graph.add(Elementwise{.a = logits, .y = changed});
    }
    const int64_t capacity = changes_.bytes / (kLogitChangeWords * kWordBytes);
    graph.add(ChangeLogits{.logits = changed,
                           .starts = layout.change_starts(metadata_.memory.get()),
                           .changes = {changes_.memory.get(), DType::i32, capacity, kLogitChangeWords}});
  }
  graph.add(Sample{.logits = changed.col_range(0, shape.candidates),
                   .tokens = tokens,
                   .settings = layout.sample_settings(metadata_.memory.get())});
  if (!shape.logprobs) return;
  const auto words = [&](DType type) {
    return Tensor{results_.get() + result_bytes(limits_, 0), type, logits.rows, StepResult::kLogprobWords};
  };
  const int64_t top = top_logprobs(shape);
  graph.add(Logprobs{.logits = logits.col_range(0, shape.candidates),
                     .tokens = tokens,
                     .logprobs = words(DType::f32).col_range(0, 1 + top),
                     .top = top > 0 ? words(DType::i32).col_range(1 + kMaxTopLogprobs, top) : Tensor{}});
}

void Executor::reserve(Arena& arena, int64_t needed) {
  if (needed <= arena.bytes) return;
  if (arena.memory) device_->synchronize({});
  programs_.clear();  // they hold the old addresses
  const int64_t bytes = std::max(needed, std::min(2 * arena.bytes, arena.most));
  arena.memory.reset();  // first, so that the old and the new never add up
  arena.bytes = 0;
  arena.memory = device_->allocate(bytes);
  arena.bytes = bytes;
}

}  // namespace bitmill
