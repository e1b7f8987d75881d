// A slot owns fixed pages of two pools, so nothing is scheduled: a window's keys and values always have one length.
#include "engine/speech_executor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/sizes.h"
#include "engine/executor.h"
#include "models/graph.h"

namespace bitmill {
namespace {

constexpr int64_t kGpuSlots = 16;
constexpr int64_t kCpuSlots = 4;  // where the encoder takes most of the time, and a batch gains little
constexpr int64_t kMostSlots = 128;
constexpr int64_t kFloatBytes = sizeof(float);

/// Within half of the free memory.
int64_t choose_slots(const Device& device, const Network& network, int64_t asked, KvType type, int64_t pages) {
  const std::vector<int64_t> buffers = KvPool::bytes(device, network, type, {.pages = pages});
  const int64_t fitting = device.memory().free / 2 / std::reduce(buffers.begin(), buffers.end());
  const int64_t wanted = asked > 0 ? asked : device.is_asynchronous() ? kGpuSlots : kCpuSlots;
  return std::clamp<int64_t>(std::min(wanted, fitting), 1, kMostSlots);
}

bool all_finite(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU);
  return largest < 0x7F800000U;
}

}  // namespace

SpeechExecutor::SpeechExecutor(Device& device, const Network& network, int64_t slots, KvType kv_type,
                               bool deterministic)
    : device_(&device),
      network_(&network),
      deterministic_(deterministic),
      text_pages_(ceil_div(network.context, kPageTokens)),
      sound_pages_(ceil_div(network.audio->positions, kPageTokens)),
      longest_feed_(std::min(network.context / 2 + 1, network.audio->positions)),
      slots_(choose_slots(device, network, slots, kv_type, text_pages_ + sound_pages_)),
      text_(device, network, kv_type, {.pages = slots_ * text_pages_}),
      sound_(device, network, kv_type, {.pages = slots_ * sound_pages_}),
      frames_{nullptr, DType::f32, 2 * network.audio->positions + 2, network.audio->bands} {
  const std::vector<float> zeros(frames_.rows * frames_.cols);
  frame_memory_ = device.allocate(std::ssize(zeros) * kFloatBytes);
  frames_.data = frame_memory_.get();
  device.upload(frames_.data, zeros.data(), std::ssize(zeros) * kFloatBytes);
  // More than either kind of step places: three arrays with a word for each row, and a few for each slot.
  const int64_t words = network.audio->positions + slots_ * (3 * longest_feed_ + text_pages_ + sound_pages_ + 3) + 64;
  metadata_ = device.allocate(words * size_of(DType::i32));
  readback_ = device.make_readback(slots_ * network.vocab * kFloatBytes);

  // The largest steps size the scratch memory. Their ops never run, so any address will do.
  const std::vector<int32_t> tokens(longest_feed_);
  Graph hearing(network.weights, listening_step(0), metadata_.get());
  network.audio->emit(hearing, frames_);
  Graph writing(network.weights, decoding_step(std::vector<Feed>(slots_, {.tokens = tokens})), metadata_.get());
  network.emit(writing);
  scratch_ = device.allocate(std::max(hearing.scratch_bytes(), writing.scratch_bytes()));
}

Tensor SpeechExecutor::place(int64_t rows, std::span<const int32_t> values) {
  const Tensor tensor{metadata_.get() + words_.size() * sizeof(int32_t), DType::i32, rows, std::ssize(values) / rows};
  words_.insert(words_.end(), values.begin(), values.end());
  words_.resize(round_up(std::ssize(words_), int64_t{4}));  // a kernel may load four at once
  return tensor;
}

Batch SpeechExecutor::place_batch(std::span<const Feed> feeds, int64_t pages,
                                  const std::function<int64_t(const Feed&)>& first) {
  std::vector<int32_t> positions, starts{0}, table;
  const auto append_run = [](std::vector<int32_t>& to, int64_t from, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to.push_back(static_cast<int32_t>(from + i));
  };
  for (const Feed& feed : feeds) {
    append_run(positions, first(feed), std::ssize(feed.tokens));
    append_run(table, feed.slot * pages, pages);
    starts.push_back(static_cast<int32_t>(positions.size()));
  }
  const auto longer = std::ranges::find_if(feeds, [](const Feed& feed) { return feed.tokens.size() > 1; });
  return {place(1, positions), place(1, starts), place(std::ssize(feeds), table), longer - feeds.begin()};
}

Step SpeechExecutor::listening_step(int64_t slot) {
  words_.clear();
  const std::vector<int32_t> rows(network_->audio->positions);
  Step step;
  step.batch = place_batch(std::array{Feed{slot, 0, rows}}, sound_pages_, &Feed::position);
  step.caches = step.source_caches = sound_.caches();
  step.batch_invariant = deterministic_;
  return step;
}

Step SpeechExecutor::decoding_step(std::span<const Feed> feeds) {
  words_.clear();
  std::vector<int32_t> ids, last_rows;
  for (const Feed& feed : feeds) {
    ids.insert(ids.end(), feed.tokens.begin(), feed.tokens.end());
    last_rows.push_back(static_cast<int32_t>(ids.size() - 1));
  }
  Step step;
  step.ids = place(1, ids);
  step.logit_rows = place(1, last_rows);
  step.batch = place_batch(feeds, text_pages_, &Feed::position);
  step.source_batch = place_batch(
      feeds, sound_pages_, [&](const Feed& feed) { return network_->audio->positions - std::ssize(feed.tokens); });
  step.caches = text_.caches();
  step.source_caches = sound_.caches();
  step.batch_invariant = deterministic_;
  return step;
}

void SpeechExecutor::upload_words() {
  device_->upload(metadata_.get(), words_.data(), std::ssize(words_) * size_of(DType::i32));
}

void SpeechExecutor::listen(int64_t slot, std::span<const float> window) {
  Graph graph(network_->weights, listening_step(slot), scratch_.get());
  if (!encoder_) {
    network_->audio->emit(graph, frames_);
    encoder_ = device_->compile(graph.take_ops());
  }
  upload_words();
  device_->upload(frames_.row_range(1, 1).data, window.data(), std::ssize(window) * kFloatBytes);
  encoder_->run();
}

std::span<const float> SpeechExecutor::decode(std::span<const Feed> feeds) {
  Graph graph(network_->weights, decoding_step(feeds), scratch_.get());
  upload_words();
  Tensor logits;
  if (graph.step().batch.single_rows == std::ssize(feeds)) {
    Compiled& compiled = decoders_[feeds.size()];
    if (!compiled.program) {
      compiled.logits = network_->emit(graph);
      compiled.program = device_->compile(graph.take_ops());
    }
    compiled.program->run();
    logits = compiled.logits;
  } else {
    logits = network_->emit(graph);
    device_->run(graph.take_ops(), {});
  }
  readback_->start(logits.data, logits.rows * logits.cols * kFloatBytes);
  const std::span values(reinterpret_cast<const float*>(readback_->wait().data()), logits.rows * logits.cols);
  if (!all_finite(values)) fail_not_finite();
  return values;
}

}  // namespace bitmill
