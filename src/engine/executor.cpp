// A shape of step gets a program at once if it only decodes, and otherwise when it comes again: under mixed traffic
// most steps with a prompt never do, and a CUDA graph takes longer to make than it saves in one run.
#include "engine/executor.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "engine/draft_policy.h"
#include "models/draft_head.h"
#include "models/graph.h"

namespace bitmill {
namespace {

constexpr int64_t kMostWarmBatch = 64;
constexpr int64_t kPrograms = 96;  // and four for each size of batch
constexpr int64_t kMostBatchesWithPrograms = 128;
constexpr int64_t kShapesSeenOnce = 64;
constexpr int64_t kFirstScratchBytes = 16 << 20;  // enough for decoding and short prompts
constexpr int64_t kFirstHeadBytes = 1 << 20;
constexpr int64_t kFirstOperandBytes = 12 << 10;  // for each sequence

StepShape largest_shape(const StepLimits& limits) {
  return {.rows = limits.rows,
          .sequences = limits.sequences,
          .logit_rows = limits.draws,
          .table_width = limits.pages,
          .head = {limits.drafts ? HeadUse::drafts : HeadUse::none},
          .drawing = Drawing::sampled,
          .window_table = true,
          .states = true,
          .adapters = true,
          .rotary_positions = true};
}

/// A step of one row more also has the gather that the largest may lack.
StepShape shape_with_most_scratch(const StepLimits& limits) {
  StepShape shape = largest_shape(limits);
  shape.rows = std::max(shape.rows, shape.logit_rows + 1);
  shape.drawing = Drawing::later;
  return shape;
}

int64_t widest_head_key(const Network& network) {
  int64_t width = 0;
  for (const CacheShape& cache : network.draft_head->layer.caches)
    width = std::max(width, cache.heads * cache.head_dim);
  return width;
}

void append(std::vector<Op>& ops, const std::vector<Op>& more) { ops.insert(ops.end(), more.begin(), more.end()); }

bool all_finite(std::span<const float> values) {
  uint32_t largest = 0;  // as bits, where NaN is above infinity; unlike a test of each, this loop is vectorised
  for (const float value : values) largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU);
  return largest < 0x7F800000U;
}

/// A matmul's kernels change only where its rows pass a multiple of a block of tokens, and long steps use large blocks.
int64_t next_warm_size(int64_t rows) { return rows < 8 ? rows + 1 : rows + (rows < 128 ? 8 : rows < 256 ? 16 : 32); }

}  // namespace

void fail_not_finite() {
  fail(ErrorKind::bad_file,
       "the model's outputs are NaN or infinite: its weights are damaged, or its activations overflow; "
       "download or convert it again");
}

struct Executor::Emitted {
  std::vector<Op> guesses;  // the head's, if the draws come later
  std::vector<Op> ops;
  int64_t scratch_bytes = 0;
  Outputs outputs;
};

Executor::Executor(Device& device, const Network& network, const KvPool& pool, const StepLimits& limits,
                   bool batch_invariant)
    : device_(&device),
      network_(&network),
      pool_(&pool),
      limits_(limits),
      batch_invariant_(batch_invariant),
      scratch_{.most = scratch_bytes(network, limits)},
      metadata_{.most = StepLayout(largest_shape(limits), network.input_width()).bytes()},
      head_words_{.most = INT64_MAX},
      operands_{.most = INT64_MAX},
      result_layout_{limits.draws},
      results_(device.allocate(result_layout_.bytes(limits.draws))),
      host_rows_(device, network.host_inputs, limits.rows) {
  reserve(scratch_, std::min(kFirstScratchBytes, scratch_.most));
  reserve(metadata_, metadata_.most);
  if (!network.pooling) reserve(operands_, std::min(limits.sequences, kMostWarmBatch) * kFirstOperandBytes);
  const std::vector<std::byte> zeros(result_layout_.bytes(limits.draws));
  device.upload(results_.get(), zeros.data(), std::ssize(zeros));
  for (Queued& queued : readbacks_) queued.readback = device.make_readback(std::ssize(zeros));
  if (!limits.drafts) return;
  reserve(head_words_, kFirstHeadBytes);
  features_ = device.allocate(limits.draws * network.hidden * size_of(DType::f32));
  const std::vector<std::byte> zero_keys(limits.sequences * widest_head_key(network) * size_of(DType::f32));
  zeros_ = device.allocate(std::ssize(zero_keys));
  device.upload(zeros_.get(), zero_keys.data(), std::ssize(zero_keys));
  guesses_ = device.make_readback(result_layout_.bytes(0));
}

int64_t Executor::scratch_bytes(const Network& network, const StepLimits& limits) {
  return trace(network, shape_with_most_scratch(limits)).scratch_bytes;
}

StepCosts Executor::costs() const {
  StepShape shape = shape_with_most_scratch({1, 1, 1, 1, limits_.drafts});
  const Emitted plain = trace(*network_, shape);
  StepCosts costs = costs_of(*device_, *network_, plain.ops);
  if (!limits_.drafts) return costs;
  costs.is_block = network_->draft_head->block > 0;
  costs.fill = share_of_weights(*network_, *plain.outputs.after_draws, plain.ops);
  shape.head.guesses = 1;
  costs.guess = share_of_weights(*network_, trace(*network_, shape).guesses, plain.ops);
  shape.head.common_only = true;
  costs.common_guess = share_of_weights(*network_, trace(*network_, shape).guesses, plain.ops);
  return costs;
}

void Executor::warm_up(int64_t candidates, bool window_table) {
  reserve(scratch_, scratch_.most);
  const auto shape_with = [&](int64_t single_rows, int64_t prompt_rows, int64_t logit_rows) {
    return StepShape{.rows = single_rows + prompt_rows,
                     .sequences = single_rows + (prompt_rows > 0 ? 1 : 0),
                     .single_rows = single_rows,
                     .logit_rows = logit_rows,
                     .table_width = table_width(1, limits_.pages),
                     .head = largest_shape(limits_).head,
                     .drawing = logit_rows > 0 ? Drawing::greedy : Drawing::none,
                     .candidates = logit_rows > 0 ? candidates : 0,
                     .window_table = window_table,
                     .states = !network_->states.empty(),
                     .adapters = network_->adapters > 0};
  };
  const auto compile = [&](const StepShape& shape) { return device_->compile(emit(shape).ops); };
  // The largest first, so that the back end's scratch grows once.
  if (limits_.rows > 1) compile(shape_with(0, limits_.rows, 0));
  for (int64_t rows = 2; rows <= limits_.rows; rows = next_warm_size(rows)) {
    compile(shape_with(0, rows, std::min(rows, limits_.draws)));
  }
  for (int64_t singles = 0; singles < std::min({int64_t{3}, limits_.sequences, limits_.rows - 1}); ++singles) {
    compile(shape_with(singles, 2, singles + 1));
  }
  for (int64_t batch = kMostWarmBatch + 8; batch <= limits_.sequences; batch = next_warm_size(batch)) {
    compile(shape_with(batch, 0, batch));
  }
  for (int64_t batch = 1; batch <= std::min(limits_.sequences, kMostWarmBatch); ++batch) {
    for (const Drawing drawing : {Drawing::greedy, Drawing::sampled, Drawing::later}) {
      StepShape shape = shape_with(batch, 0, batch);
      shape.drawing = drawing;
      Emitted emitted = emit(shape);
      this->compile(std::move(emitted), remember(shape));
    }
  }
  warm_up_draws(shape_with(1, 0, 1), candidates);
  warm_up_guesses(shape_with(1, 0, 1));
}

// Only the kernels: the programs are too many to be kept.
void Executor::warm_up_guesses(const StepShape& one_row) {
  for (int64_t batch = 1; batch <= std::min(limits_.sequences, kMaxDraftRows) && 2 * batch <= limits_.draws;
       batch *= 2) {
    StepShape shape = one_row;
    shape.sequences = batch;
    shape.single_rows = 0;
    shape.rows = shape.logit_rows = 2 * batch;
    shape.guess_states = shape.states ? 1 : 0;
    if (!limits_.drafts && shape.states) device_->compile(emit(shape).ops);
    for (int kind = 0; limits_.drafts && kind < 4; ++kind) {
      shape.head = {
          .use = HeadUse::drafts, .guesses = 1, .checked = true, .common_only = kind < 2, .sampled = kind % 2 == 1};
      device_->compile(emit(shape).ops);
    }
  }
}

void Executor::warm_up_draws(StepShape one_row, int64_t candidates) {
  reserve(operands_, kFirstOperandBytes + mask_words(candidates) * size_of(DType::i32));
  one_row.drawing = Drawing::later;
  const Outputs outputs = emit(one_row).outputs;
  for (const float temperature : {0.0F, 1.0F}) {
    Draws draws;
    draws.candidates = candidates;
    draws.add({.temperature = temperature}, 1);
    draws.change(std::array{LogitChange{}});
    for (const bool masked : {false, true}) {
      if (masked) draws.mask();
      device_->compile(
          draws.ops(outputs.logits, outputs.spare, operands_.memory.get(), result_layout_, results_.get()));
    }
  }
}

void Executor::queue(std::span<const Segment> segments, const Draws& draws, const Drafts& drafts) {
  const Drawing drawing = draws.settings().empty() ? Drawing::none
                          : draws.is_greedy()      ? Drawing::greedy
                                                   : Drawing::sampled;
  launch(shape_for(segments, drawing, draws.candidates, drafts), segments, draws.settings(), drafts);
  // Also after a step with no draws: waiting for it keeps a long prompt from being queued whole, beyond cancelling.
  read_back(0, 0);
}

void Executor::queue_logits(std::span<const Segment> segments, int64_t candidates, const Drafts& drafts) {
  undrawn_ = launch(shape_for(segments, Drawing::later, candidates, drafts), segments, {}, drafts);
}

StepResult Executor::collect_guesses() { return {guesses_->wait(), result_layout_, 0}; }

void Executor::queue_draws(const Draws& draws) {
  draws.pack(host_words_);
  upload_words(operands_);
  std::vector<Op> ops =
      draws.ops(undrawn_.logits, undrawn_.spare, operands_.memory.get(), result_layout_, results_.get());
  if (undrawn_.after_draws) append(ops, *undrawn_.after_draws);
  device_->run(ops, {});
  read_back(draws.has_logprobs() ? undrawn_.logits.rows : 0, draws.top_logprobs());
}

void Executor::upload_words(Arena& arena) {
  const int64_t bytes = std::ssize(host_words_) * size_of(DType::i32);
  reserve(arena, bytes);
  device_->upload(arena.memory.get(), host_words_.data(), bytes);
}

void Executor::read_back(int64_t logprob_rows, int64_t top_logprobs) {
  invariant(queued_ - collected_ < kMaxQueued, "a readback is free");
  Queued& queued = readbacks_[queued_ % kMaxQueued];
  queued.readback->start(results_.get(), result_layout_.bytes(logprob_rows));
  queued.top_logprobs = top_logprobs;
  ++queued_;
}

StepResult Executor::collect() {
  invariant(collected_ < queued_, "a step is queued");
  const Queued& queued = readbacks_[collected_++ % kMaxQueued];
  return {queued.readback->wait(), result_layout_, queued.top_logprobs};
}

void Executor::compute_logits(std::span<const Segment> segments, std::vector<float>& logits, bool of_head) {
  StepShape shape = shape_for(segments, Drawing::none, 0, {});
  shape.head = {of_head ? HeadUse::logits : HeadUse::none};
  const Tensor result = launch(shape, segments, {}, {}).logits;
  logits.resize(result.rows * result.cols);
  device_->download(logits.data(), result.data, std::ssize(logits) * size_of(DType::f32));
  if (!all_finite(logits)) fail_not_finite();
}

StepShape Executor::shape_for(std::span<const Segment> segments, Drawing drawing, int64_t candidates,
                              const Drafts& drafts) const {
  StepShape shape = shape_of(segments, limits_.pages);
  shape.states = !network_->states.empty();
  shape.adapters = network_->adapters > 0;
  shape.drawing = drawing;
  shape.candidates = drawing != Drawing::none ? candidates : 0;
  if (limits_.drafts) shape.head = drafts.shape();
  return shape;
}

const Executor::Outputs& Executor::launch(const StepShape& shape, std::span<const Segment> segments,
                                          std::span<const SampleSettings> settings, const Drafts& drafts) {
  const auto found = programs_.find(shape);
  const bool seen = found != programs_.end();
  Compiled* compiled = seen ? &found->second : nullptr;
  Emitted emitted;
  if (!seen || !compiled->program) {
    emitted = emit(shape);  // which may forget every program
    compiled = &remember(shape);
    compiled->outputs = emitted.outputs;
    if (seen || shape.single_rows == shape.rows || shape.head.checked) compile(std::exchange(emitted, {}), *compiled);
  }
  compiled->last_use = ++launches_;
  StepLayout(shape, network_->input_width()).pack(segments, settings, host_words_);
  upload_words(metadata_);  // for which `emit` has made room
  host_rows_.upload(segments);
  if (shape.head.use != HeadUse::none) upload_head_words(shape, segments, drafts);
  if (compiled->guesses) {
    compiled->guesses->run();
    guesses_->start(results_.get(), result_layout_.bytes(0));
  }
  if (compiled->program) {
    compiled->program->run();
  } else {
    device_->run(emitted.ops, {});
  }
  return compiled->outputs;
}

// Kernels read positions before the kernel before them has ended, so no program may patch its own.
void Executor::upload_head_words(const StepShape& shape, std::span<const Segment> segments, const Drafts& drafts) {
  const HeadStep head(*network_, shape);
  std::vector<int32_t> step_words = std::exchange(host_words_, {});
  head.pack(segments, drafts, host_words_);
  const std::vector<Op> patches =
      head.add_patches(segments, drafts, step_words, metadata_.memory.get(), head_memory(), host_words_);
  invariant(std::ssize(host_words_) * size_of(DType::i32) <= head_words_.bytes, "the head's words have room");
  upload_words(head_words_);
  if (!patches.empty()) device_->run(patches, {});
}

void Executor::compile(Emitted emitted, Compiled& compiled) {
  compiled.program = device_->compile(std::move(emitted.ops));
  if (!emitted.guesses.empty()) compiled.guesses = device_->compile(std::move(emitted.guesses));
  compiled.outputs = std::move(emitted.outputs);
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
    const int64_t most =
        has_program ? kPrograms + 4 * std::min(limits_.sequences, kMostBatchesWithPrograms) : kShapesSeenOnce;
    if (count >= most) programs_.erase(oldest);
  }
  return programs_[shape];
}

Executor::Emitted Executor::emit(const StepShape& shape) {
  const StepLayout layout(shape, network_->input_width());
  reserve(metadata_, layout.bytes());
  if (shape.head.use != HeadUse::none) reserve(head_words_, HeadStep(*network_, shape).most_bytes());
  Step step = layout.step(metadata_.memory.get());
  step.earlier = result_layout_.earlier(results_.get());
  step.caches = pool_->caches();
  step.states = pool_->states();
  step.host_inputs = host_rows_.view(shape.rows);
  step.batch_invariant = batch_invariant_;
  while (true) {
    Emitted emitted = emit_ops(*network_, shape, step, layout.sample_settings(metadata_.memory.get()), head_memory(),
                               scratch_.memory.get());
    if (emitted.scratch_bytes <= scratch_.bytes) return emitted;
    reserve(scratch_, emitted.scratch_bytes);
  }
}

HeadMemory Executor::head_memory() const {
  return {head_words_.memory.get(),
          results_.get(),
          result_layout_,
          {features_.get(), DType::f32, limits_.draws, network_->hidden},
          {zeros_.get(), DType::f32, limits_.sequences, limits_.drafts ? widest_head_key(*network_) : 0}};
}

Executor::Emitted Executor::trace(const Network& network, const StepShape& shape) {
  static std::byte anywhere{};
  const std::vector<KvCache> caches(network.caches.size());
  const std::vector<Tensor> states(network.states.size());
  Step step = StepLayout(shape, network.input_width()).step(&anywhere);
  step.caches = caches;
  step.states = states;
  step.host_inputs = {&anywhere, DType::f32, shape.rows, network.host_inputs.width};
  const HeadMemory memory{
      &anywhere, &anywhere, {shape.logit_rows}, {&anywhere, DType::f32, shape.logit_rows, network.hidden}};
  return emit_ops(network, shape, step, {}, memory, &anywhere);
}

Executor::Emitted Executor::emit_ops(const Network& network, const StepShape& shape, const Step& step,
                                     const Tensor& settings, const HeadMemory& memory, std::byte* scratch) {
  const bool has_head = shape.head.use != HeadUse::none;
  Graph graph(network.weights, step, scratch);
  Tensor x;
  Outputs outputs{network.emit(graph, has_head && shape.head.use != HeadUse::rests ? &x : nullptr)};
  if (shape.drawing == Drawing::later) {
    outputs.spare = graph.activation(outputs.logits.rows, outputs.logits.cols);
  } else if (shape.drawing != Drawing::none) {
    Sample sample = memory.layout.sample(outputs.logits.col_range(0, shape.candidates), memory.results);
    sample.settings = settings;
    graph.add(sample);
  }
  auto* const unused = static_cast<std::byte*>(graph.activation(0, 0).data);
  Emitted emitted{.ops = graph.take_ops(), .scratch_bytes = graph.scratch_bytes(), .outputs = std::move(outputs)};
  if (!has_head) return emitted;

  const HeadStep head(network, shape);
  std::vector<Op> after_draws;
  const int64_t before = head.emit_guesses(step, memory, scratch, emitted.guesses);
  const int64_t after = head.emit_after_draws(step, x, emitted.outputs.logits, memory, unused, after_draws);
  emitted.scratch_bytes = std::max({emitted.scratch_bytes, before, unused - scratch + after});
  if (shape.drawing == Drawing::later) {
    emitted.outputs.after_draws = std::make_shared<std::vector<Op>>(std::move(after_draws));
    return emitted;
  }
  append(emitted.guesses, emitted.ops);
  emitted.ops = std::exchange(emitted.guesses, {});
  append(emitted.ops, after_draws);
  return emitted;
}

void Executor::reserve(Arena& arena, int64_t needed) {
  if (needed <= arena.bytes) return;
  if (arena.memory) device_->synchronize({});
  if (&arena != &operands_) programs_.clear();  // they hold the old addresses
  const int64_t bytes = std::max(needed, std::min(2 * arena.bytes, arena.most));
  arena.memory.reset();  // first, so that the old and the new never add up
  arena.bytes = 0;
  arena.memory = device_->allocate(bytes);
  arena.bytes = bytes;
}

}  // namespace bitmill
