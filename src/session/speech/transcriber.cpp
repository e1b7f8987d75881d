#include "session/speech/transcriber.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bitmill {
namespace {

bool is_over(const std::shared_ptr<SpeechJob>& job) { return !job || job->error || job->hearing.done(); }

}  // namespace

Transcriber::Transcriber(Device& device, const Network& network, const ModelText& text, int64_t slots, KvType kv_type,
                         bool deterministic)
    : network_(&network),
      vocabulary_(text, network.vocab),
      executor_(device, network, slots, kv_type, deterministic),
      running_(executor_.slots()),
      window_(window_frames() * network.audio->bands) {}

int64_t Transcriber::bytes_for(double seconds) const {
  return std::max(window_frames(), static_cast<int64_t>(seconds * kFramesPerSecond)) * network_->audio->bands *
         size_of(DType::f32);
}

std::shared_ptr<SpeechJob> Transcriber::make_job(const TranscribeOptions& options, int64_t rate, double seconds,
                                                 const std::function<void(const SampleSink&)>& read) const {
  SpeechTask task(vocabulary_, options, executor_.longest_feed());
  Spectrogram sound(network_->audio->bands, window_frames(), rate, seconds, read);
  return std::make_shared<SpeechJob>(
      SpeechJob{{vocabulary_, std::move(task), std::move(sound), window_frames(), network_->context}});
}

std::shared_ptr<SpeechJob> Transcriber::prepare(AudioFile& file, const TranscribeOptions& options) const {
  return make_job(options, file.rate(), file.seconds().value_or(0), [&](const SampleSink& sink) { file.read(sink); });
}

std::shared_ptr<SpeechJob> Transcriber::prepare(std::span<const float> samples, int64_t rate,
                                                const TranscribeOptions& options) const {
  if (rate < kLowestSampleRate || rate > kHighestSampleRate || std::ssize(samples) > kMaxAudioSeconds * rate) {
    fail(ErrorKind::invalid_argument,
         "a sound must have {} to {} samples a second and last at most {} s; this has {} samples at {}",
         kLowestSampleRate, kHighestSampleRate, kMaxAudioSeconds, samples.size(), rate);
  }
  return make_job(options, rate, static_cast<double>(samples.size()) / static_cast<double>(rate),
                  [&](const SampleSink& sink) {
                    for (size_t at = 0; at < samples.size(); at += rate)
                      sink(samples.subspan(at, std::min<size_t>(rate, samples.size() - at)));
                  });
}

bool Transcriber::advance(const std::shared_ptr<SpeechJob>& job) {
  if (!std::exchange(job->submitted, true)) waiting_.push_back(job);
  if (!is_over(job)) step();
  if (job->error) std::rethrow_exception(job->error);
  return job->hearing.done();
}

void Transcriber::step() {
  std::vector<std::shared_ptr<SpeechJob>> jobs;  // by slot
  std::vector<SpeechExecutor::Feed> feeds;
  for (std::weak_ptr<SpeechJob>& slot : running_) {
    for (; is_over(slot.lock()) && !waiting_.empty(); waiting_.pop_front()) slot = waiting_.front();
    const std::shared_ptr<SpeechJob>& job = jobs.emplace_back(slot.lock());
    if (!is_over(job)) feeds.push_back({std::ssize(jobs) - 1, job->hearing.position(), job->hearing.feed()});
  }
  if (feeds.empty()) return;  // one was dropped just now
  std::ranges::sort(feeds, {}, [](const auto& feed) { return feed.tokens.size(); });
  try {
    for (const SpeechExecutor::Feed& feed : feeds) {
      Hearing& hearing = jobs[feed.slot]->hearing;
      const std::optional<int64_t> first = hearing.take_window();
      if (!first) continue;
      hearing.sound().fill_window(*first, window_);
      executor_.listen(feed.slot, window_);
    }
    const std::span<const float> logits = executor_.decode(feeds);
    for (size_t i = 0; i < feeds.size(); ++i)
      jobs[feeds[i].slot]->hearing.advance(logits.subspan(i * network_->vocab, network_->vocab));
  } catch (const std::exception&) {
    for (const SpeechExecutor::Feed& feed : feeds) jobs[feed.slot]->error = std::current_exception();
  }
}

void Transcriber::warm_up() {
  if (!executor_.compiles()) return;
  const std::vector<int32_t> tokens(3, vocabulary_.start);
  std::vector<SpeechExecutor::Feed> feeds;
  for (int64_t slot = 0; slot < slots(); ++slot) {
    executor_.listen(slot, window_);
    feeds.push_back({slot, 0, tokens});
    executor_.decode(feeds);
    feeds.back().tokens = std::span(tokens).first(1);
    executor_.decode(feeds);
  }
}

}  // namespace bitmill
